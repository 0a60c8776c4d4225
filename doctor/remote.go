package doctor

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/lifecycle"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/s3client"
	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
)

// quiet takes the logs of what is checked, since the report has their errors.
var quiet = slog.New(slog.DiscardHandler)

func (e *examination) checkServer(ctx context.Context) Check {
	cache, err := kvcache.Open(ctx, kvcache.Options{Server: e.Cache.Server, Logger: quiet})
	var stats kvcache.Stats
	if err == nil {
		defer cache.Close(ctx)
		stats, err = cache.Stats(ctx)
	}
	if err != nil {
		return fail("Start a server of this release there, and run this as its user or in its --group.", "%v", err)
	}
	var down []string
	if stats.DirsDown > 0 {
		down = append(down, fmt.Sprintf("%d of %d directories", stats.DirsDown, stats.Dirs))
	}
	for kind, backend := range map[proto.Tier]kvcache.TierStats{proto.Peer: stats.Peer, proto.Shared: stats.Shared, proto.S3: stats.S3} {
		if backend.Down {
			down = append(down, fmt.Sprintf("the %v tier", kind))
		} else if kind == proto.Peer && backend.MembersDown > 0 {
			down = append(down, fmt.Sprintf("%d of %d peers", backend.MembersDown, backend.Members))
		}
	}
	if slices.Sort(down); len(down) > 0 {
		return fail("The server's log has the cause.", "it answers, but these are down: %s", strings.Join(down, ", "))
	}
	return pass("it answers at %s, with %d chunks and a RAM tier of %s", e.socket, stats.Chunks, units.Size(stats.RAMCapacityBytes))
}

// checkPeers joins no group, and connects to no member that it learns of from etcd.
func (e *examination) checkPeers() {
	var probes []probe
	if e.Peers.Etcd != nil {
		probes = append(probes, probe{"etcd", e.checkEtcd})
	}
	if len(e.Peers.Static) > 0 {
		// It listens only on loopback, so it does not take the port of a running server.
		agent, err := transfer.NewAgent(transfer.Options{Cleartext: e.Peers.Agent.Cleartext, Logger: quiet})
		if err != nil {
			e.check("peers", func(context.Context) Check { return fail("Bring the loopback interface up.", "%v", err) })
			return
		}
		defer agent.Close(e.ctx)
		for _, hostPort := range e.Peers.Static {
			hostPort = strings.TrimSpace(hostPort)
			probes = append(probes, probe{"peer " + hostPort, func(ctx context.Context) Check { return e.checkPeer(ctx, agent, hostPort) }})
		}
	}
	e.checkAtOnce(probes...)
}

func (e *examination) checkPeer(ctx context.Context, agent *transfer.Agent, hostPort string) Check {
	address, err := transfer.AddressFor(hostPort, e.Peers.Agent.Secret)
	if err != nil {
		return fail("Write it as HOST:PORT, and put 16 bytes or more in TELPHER_PEER_SECRET.", "%v", err)
	}
	began := time.Now()
	endpoint, err := agent.Connect(ctx, address, transfer.EndpointOptions{})
	switch {
	case errors.Is(err, transfer.ErrDenied) || errors.Is(err, transfer.ErrStale):
		return fail("Give every host the same TELPHER_PEER_SECRET.", "%v", err)
	case err != nil:
		return fail("Start its server, of this release, and open that port between the hosts.", "%v", err)
	}
	defer endpoint.Close()
	return pass("it has the same secret, and connected in %v", time.Since(began).Round(100*time.Microsecond))
}

func (e *examination) checkEtcd(ctx context.Context) Check {
	options := *e.Peers.Etcd
	options.Logger = quiet
	members, err := etcd.List(ctx, options)
	switch {
	case errors.Is(err, etcd.ErrRefused):
		return fail("Mend --etcd-user and TELPHER_ETCD_PASSWORD, or the certificates, and let that user read and write under --etcd-prefix.", "%v", err)
	case err != nil:
		return fail("Mend --etcd, or start the cluster and open its port to this host.", "%v", err)
	}
	return pass("members of the group: %d", len(members))
}

func (e *examination) checkBucket(keysKnown bool) {
	o := e.S3
	client, err := s3client.New(s3client.Config{
		URL: o.URL, Endpoint: o.Endpoint, Region: o.Region, AccessKeyID: o.AccessKeyID, SecretAccessKey: o.SecretAccessKey, SessionToken: o.SessionToken,
	})
	if err != nil {
		e.check("bucket", func(context.Context) Check { return fail("Write it as s3://bucket/prefix.", "%v", err) })
		return
	}
	defer client.Close()
	if !e.check("bucket", func(ctx context.Context) Check { return checkAccess(ctx, client) }) {
		return
	}
	e.check("lifecycle", func(ctx context.Context) Check { return checkLifecycle(ctx, client) })
	if keysKnown {
		e.check("objects", e.checkObjects)
	}
}

func checkAccess(ctx context.Context, client *s3client.Client) Check {
	name, content, began := client.Prefix+"doctor-"+rand.Text(), []byte("telpher doctor"), time.Now()
	refused := func(action, right string, err error) Check {
		return fail("Mend the bucket's name, endpoint, region or credentials, and allow "+right+".", "%v", client.Explain(ctx, action, err))
	}
	if err := client.List(ctx, name, 1, func(string, int64) {}); err != nil {
		return refused("listing", "s3:ListBucket", err)
	}
	if _, err := client.Client.PutObject(ctx, client.Bucket, name, bytes.NewReader(content), int64(len(content)), minio.PutObjectOptions{}); err != nil {
		return refused("writing", "s3:PutObject", err)
	}
	body, _, _, readErr := client.GetObject(ctx, client.Bucket, name, minio.GetObjectOptions{})
	if readErr == nil {
		_, readErr = io.ReadFull(body, content)
		body.Close()
	}
	if err := client.RemoveObject(ctx, client.Bucket, name, minio.RemoveObjectOptions{}); err != nil {
		return refused("removing "+name, "s3:DeleteObject", err)
	} else if readErr != nil {
		return refused("reading", "s3:GetObject", readErr)
	}
	return pass("%s: listed, wrote, read and removed in %v", client, time.Since(began).Round(time.Millisecond))
}

func checkLifecycle(ctx context.Context, client *s3client.Client) Check {
	rules, err := client.GetBucketLifecycle(ctx, client.Bucket)
	if err != nil && minio.ToErrorResponse(err).Code != "NoSuchLifecycleConfiguration" {
		// The cache itself needs no right to read them.
		return pass("not known: %v", client.Explain(ctx, "reading the rules", err))
	} else if err != nil {
		rules = lifecycle.NewConfiguration()
	}
	for _, rule := range rules.Rules {
		filter := rule.RuleFilter
		covers := strings.HasPrefix(client.Prefix, rule.Prefix+filter.Prefix+filter.And.Prefix) && filter.Tag.IsEmpty() && len(filter.And.Tags) == 0
		if rule.Status == "Enabled" && covers && rule.Expiration.Days > 0 {
			return pass("objects expire after %d days", rule.Expiration.Days)
		}
	}
	return fail(fmt.Sprintf("Give the bucket a lifecycle rule that expires the prefix %q after some days.", client.Prefix), "no rule removes old objects, and nothing else caps the bucket")
}

func (e *examination) checkObjects(ctx context.Context) Check {
	opened, err := tier.PluginOf(s3.New(*e.S3)).Open(ctx, tier.Env{Log: quiet, Keys: e.keys})
	if err == nil {
		defer opened.Close()
		err = opened.(tier.Preparer).Prepare(ctx, func() {})
	}
	if err != nil {
		return fail("Give --key-file with the key of those objects, or name another prefix.", "%v", err)
	}
	return pass("a sample of them needs no other key")
}
