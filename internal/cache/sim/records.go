package sim

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// falseLabel marks a record that has its checksum, and that no client has announced.
const falseLabel = "false"

// record returns what a client announces for the prompt's identity and split.
func (p prompt) record() proto.Record {
	return proto.Record{Digest: proto.Namespace{p.namespace}, Label: "model", Fields: []proto.Field{{Name: "weights", Value: fmt.Sprint(p.namespace)}}, Split: string([]byte{p.split})}
}

func (c *client) announce(p prompt) error {
	s := c.session()
	_, err := call(context.Background(), s, func() (struct{}, error) { return struct{}{}, s.end.Announce(context.Background(), p.record()) })
	return err
}

// records returns those that the owner knows of the prompt's identity. Each has to be as somebody wrote it.
func (c *client) records(p prompt) (proto.Records, error) {
	s, of := c.session(), p.shelf().Namespace.Stem()
	known, err := call(context.Background(), s, func() (proto.Records, error) { return s.end.Records(context.Background(), of) })
	for _, r := range known.List {
		if p.split = r.Split[0]; r.Digest.Stem() != of || r.Label != falseLabel && !r.Equal(new(p.record())) {
			c.host.failf("the owner has a record that nobody wrote: %+v", r)
		}
	}
	return known, err
}

// open announces a prompt's split, and returns the prompt in each split that the owner knows, its own first.
func (c *client) open(p prompt) (splits []prompt) {
	s, splits := c.session(), []prompt{p}
	announced := c.announce(p) == nil
	known, err := c.records(p)
	if announced && err == nil && c.connection == s && !slices.ContainsFunc(known.List, func(r proto.Record) bool { return r.Equal(new(p.record())) }) {
		c.host.failf("a record that a client has open is missing, or false")
	}
	for _, r := range known.List {
		if split := r.Split[0]; split != p.split && len(splits) < proto.MaxAlternatives {
			splits = append(splits, p.inSplit(split))
		}
	}
	return splits
}

// among returns the query for a prompt in several splits.
func among(splits ...prompt) proto.Query {
	q := splits[0].query()
	for _, other := range splits[1:] {
		q.Others = append(q.Others, []proto.Shelf{other.shelf()})
	}
	return q
}

// partsFound returns those to load, each chunk's from the split that the answer names.
func partsFound(answer proto.Answer, splits []prompt) (parts []proto.Request) {
	for i := range answer.Tiers {
		p := splits[0]
		if len(splits) > 1 {
			p = splits[answer.Choices[i]]
		}
		parts = append(parts, p.parts()[i*int(p.ranks):][:p.ranks]...)
	}
	return parts
}

func recordFiles(disk *vfs.Disk) []string {
	return slices.DeleteFunc(disk.Files(), func(path string) bool { return !strings.HasSuffix(path, ".record") })
}

// spoilRecords tears, removes or falsifies some on a host's disks. None of that takes more space.
func (s *storm) spoilRecords(h *host) (spoilt bool) {
	for _, m := range h.mounts {
		for _, path := range recordFiles(m.disk) {
			b, err := vfs.ReadFile(h.system, m.path+path, format.MaxRecordBytes)
			r, damage := format.DecodeRecord(b)
			if m.away || err != nil || damage != nil || s.oneIn(2) || h.system.Remove(m.path+path) != nil {
				continue
			}
			switch spoilt = true; s.random.IntN(5) {
			case 0:
				continue
			case 1:
				b = b[:s.random.IntN(len(b))]
			case 2:
				b[s.random.IntN(len(b))]++
			default:
				r.Label, r.Split = falseLabel, pick(s.kernel, r.Split, string([]byte{byte(s.random.IntN(8))}))
				path, b = filepath.Dir(path)+"/"+format.RecordName(r.Name()), format.EncodeRecord(&r)
			}
			_ = vfs.WriteFile(h.system, m.path+path, unix.O_CREAT|unix.O_TRUNC, b) // On a full disk it stays gone.
		}
	}
	return spoilt
}

// checkRecords is for an idle owner: a record in its directories is of an identity that it still has something of.
func (r *run) checkRecords() error {
	identities, _ := r.owner.Identities(0) // It fails only for another directory.
	for _, m := range r.host.mounts {
		for _, path := range recordFiles(m.disk) {
			name, _ := format.ParseRecordName(filepath.Base(path))
			if m.own && !slices.ContainsFunc(identities, func(id proto.Identity) bool { return id.Digest.Stem() == name.Digest.Stem() }) {
				return fmt.Errorf("%s outlives its identity", path)
			}
		}
	}
	return nil
}

// Exchange implements tier.Exchanger, in one try.
func (p *peers) Exchange(ctx context.Context) {
	guest := p.run.owner.ConnectGuest()
	defer guest.Close()
	identities, _ := guest.Identities(ctx, 0) // It fails only for another directory.
	for _, id := range slices.DeleteFunc(identities, func(id proto.Identity) bool { return !id.Open }) {
		own, _ := guest.Records(ctx, id.Digest.Stem()) // A closed owner has none.
		for _, c := range p.others() {
			theirs, _ := call(ctx, c, func() (proto.Records, error) { // Nor has a peer that fails.
				for _, r := range own.List {
					_ = c.end.Announce(context.Background(), r) // Records fails too.
				}
				return c.end.Records(context.Background(), id.Digest.Stem())
			})
			for _, r := range theirs.List {
				_ = guest.Announce(ctx, r) // It fails only once the owner is closed.
			}
		}
	}
}
