package etcd

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/telpher-io/telpher/internal/logging"
)

const (
	defaultPrefix = "/telpher/agents/"
	defaultTTL    = 10 * time.Second
	maxNameBytes  = 255
)

// Options say where a group lives. The zero value is an etcd on this host.
type Options struct {
	// Endpoints are members of one etcd cluster, as host:port, http://host:port or
	// https://host:port. The default is 127.0.0.1:2379.
	// They are all http or all https.
	Endpoints []string
	// Prefix is the folder of the group's keys. The default is "/telpher/agents/".
	Prefix string
	// TLS has the authorities to trust and the client's certificate. Without it,
	// https endpoints are checked against the system's authorities.
	TLS *tls.Config
	// Username and Password are those of an etcd user who may read and write under Prefix.
	Username, Password string
	// TTL is how long an agent that died stays a member, rounded up to whole seconds.
	// The default is 10 seconds.
	// etcd raises one that is shorter than 1.5 of its election timeouts.
	TTL time.Duration
	// Logger replaces the default, which writes to standard error at the level of
	// TELPHER_LOG, or warnings if that is not set.
	Logger *slog.Logger

	// afterList lets a test act between a listing and the watch that follows it.
	afterList func()
}

func (o *Options) complete() (err error) {
	if o.TTL < 0 {
		return fmt.Errorf("a TTL of %v", o.TTL)
	}
	o.TTL = (cmp.Or(o.TTL, defaultTTL) + time.Second - 1).Truncate(time.Second)
	o.Prefix = strings.TrimSuffix(cmp.Or(o.Prefix, defaultPrefix), "/") + "/"
	if (o.Username == "") != (o.Password == "") {
		return errors.New("a user name and a password go together, and only one is set")
	}
	if o.Endpoints = slices.Clone(o.Endpoints); len(o.Endpoints) == 0 {
		o.Endpoints = []string{"127.0.0.1:2379"}
	}
	for i, endpoint := range o.Endpoints {
		if o.Endpoints[i], err = o.completeEndpoint(endpoint); err != nil {
			return fmt.Errorf("endpoint %d: %w", i+1, err)
		}
		// The client treats every endpoint as it does the first.
		if encrypted(o.Endpoints[i]) != encrypted(o.Endpoints[0]) {
			return fmt.Errorf("%s and %s differ in their use of TLS", o.Endpoints[0], o.Endpoints[i])
		}
	}
	if o.Logger == nil {
		o.Logger, err = logging.FromEnv(slog.LevelWarn)
	}
	return err
}

// completeEndpoint returns scheme://host:port. Its errors do not quote what may be a password.
func (o *Options) completeEndpoint(endpoint string) (string, error) {
	if strings.Contains(endpoint, "@") {
		return "", errors.New("it holds a user name or password: give those as options")
	}
	endpoint = strings.TrimSuffix(strings.TrimSpace(endpoint), "/")
	if !strings.Contains(endpoint, "://") {
		if o.TLS != nil {
			endpoint = "https://" + endpoint
		} else {
			endpoint = "http://" + endpoint
		}
	}
	scheme, hostPort, _ := strings.Cut(endpoint, "://")
	host, port, _ := net.SplitHostPort(hostPort)
	_, badPort := strconv.ParseUint(port, 10, 16)
	if badPort != nil || host == "" || strings.ContainsAny(host, "/?") || (scheme != "http" && scheme != "https") {
		const want = "want host:port, http://host:port or https://host:port"
		if badPort != nil && strings.Contains(hostPort, ":") || strings.Contains(hostPort, "?") {
			return "", errors.New(want)
		}
		return "", fmt.Errorf("%s, not %.300q", want, endpoint)
	}
	if o.TLS != nil && !encrypted(endpoint) {
		return "", fmt.Errorf("%s would not use the TLS settings: write https", endpoint)
	}
	return endpoint, nil
}

func encrypted(endpoint string) bool { return strings.HasPrefix(endpoint, "https:") }

// validName leaves out the slash, so that the keys of a group under a longer prefix are no members.
func validName(name string) bool {
	return name != "" && len(name) <= maxNameBytes && utf8.ValidString(name) &&
		!strings.ContainsFunc(name, func(r rune) bool { return r == '/' || unicode.IsControl(r) })
}
