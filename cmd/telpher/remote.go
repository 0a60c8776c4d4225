package main

import (
	"bufio"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/userpath"
	"github.com/telpher-io/telpher/kvcache"
)

// ServerFlag is that of the commands which steer a running server.
type ServerFlag struct {
	Server string `env:"TELPHER_SOCKET" aliases:"socket" path:"file" placeholder:"SOCKET" help:"The server's socket. Default: that of the one server which this user's engines have started."`
}

// socket returns the one to use.
func (f ServerFlag) socket(ctx context.Context) (string, error) {
	if f.Server != "" {
		return filepath.Abs(f.Server)
	}
	found := slices.DeleteFunc(launch.Sockets(), func(path string) bool {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
		if err == nil {
			conn.Close()
		}
		return err != nil
	})
	switch len(found) {
	case 0:
		return "", fmt.Errorf("no server runs in %s, where engines start theirs: give another's socket as --server", launch.Home())
	case 1:
		return found[0], nil
	}
	return "", usagef("several servers run, so give one as --server: %s", strings.Join(found, ", "))
}

// use runs work on a connection to the server.
func (f ServerFlag) use(ctx context.Context, work func(*kvcache.Cache) error) error {
	path, err := f.socket(ctx)
	if err != nil {
		return err
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Type() != fs.ModeSocket {
		return usagef("%s is no socket: give the server's, which its log names, or leave --server out", asText(path))
	}
	// As a URL, since the path has been expanded already.
	cache, err := kvcache.Open(ctx, kvcache.Options{Server: userpath.URL(path), Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	ended, end := context.WithCancel(ctx)
	end()
	defer cache.Close(ended) // It has stored nothing, so it need not wait for others' writes.
	return work(cache)
}

// SelectionFlags name chunks by whose they are.
type SelectionFlags struct {
	Tenant   string   `placeholder:"NAME" help:"Only this tenant's: its name or cache salt, - to read that from standard input, tag:DIGITS as status shows it, or tag:none."`
	Model    string   `placeholder:"NAME" help:"Only this model's, as status shows it."`
	Identity []string `placeholder:"DIGEST" help:"Only this identity's, as status or store ls shows it."`
	All      bool     `help:"Everything."`
}

// selection refuses one that names nothing, unless something else has narrowed it.
func (f SelectionFlags) selection(narrowed bool) (of kvcache.Selection, err error) {
	switch narrowed = narrowed || f.Tenant != "" || f.Model != "" || len(f.Identity) > 0; {
	case narrowed && f.All:
		return of, usagef("--all cannot be narrowed: leave it out, or the others")
	case f.Model != "" && len(f.Identity) > 0:
		return of, usagef("--model takes all of that model's identities, whatever --identity names: give one of the two")
	case !narrowed && !f.All:
		return of, usagef("say which chunks: --tenant, --model, --identity or --all")
	}
	if of = (kvcache.Selection{Model: f.Model, Identities: f.Identity}); f.Tenant != "" {
		of.Tenant = new(kvcache.Tenant)
		*of.Tenant, err = readSecretTenant(f.Tenant)
	}
	return of, err
}

// checkTenant refuses a name that is no tenant's here, but is what status shows of one. It would select nothing, and seem to have worked.
func (f SelectionFlags) checkTenant(ctx context.Context, cache *kvcache.Cache, of kvcache.Selection) error {
	if of.Tenant == nil || strings.HasPrefix(f.Tenant, tagPrefix) {
		return nil
	}
	status, err := cache.Status(ctx)
	if err != nil || slices.ContainsFunc(status.Tenants, func(t proto.TenantStatus) bool { return t.Tenant == of.Tenant.String() }) {
		return err
	}
	for _, t := range status.Tenants {
		if kvcache.TenantOf(t.Tenant) == *of.Tenant || t.Label != "" && kvcache.TenantOf(t.Label) == *of.Tenant {
			return usagef("--tenant takes a name or a salt, and that is a label or a tag: give %s%s for its tenant, or %[1]s%[3]s if it is a salt too", tagPrefix, t.Tenant, of.Tenant)
		}
	}
	return nil
}

// KeyedFlags may name the chunks' keys too.
type KeyedFlags struct {
	ServerFlag
	SelectionFlags
	Keys string `path:"file" placeholder:"FILE" help:"Only these chunks: a key of 64 hexadecimal digits on each line."`
}

func (f KeyedFlags) selection() (kvcache.Selection, error) {
	of, err := f.SelectionFlags.selection(f.Keys != "")
	if err == nil && f.Keys != "" {
		of.Keys, err = readKeys(f.Keys)
	}
	return of, err
}

func asUTF8(text io.Reader) io.Reader {
	return transform.NewReader(text, unicode.BOMOverride(transform.Nop))
}

func readKeys(path string) (keys []kvcache.Key, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, usageError{err}
	}
	defer file.Close()
	lines := bufio.NewScanner(asUTF8(file))
	for number := 1; lines.Scan(); number++ {
		for text := range strings.FieldsSeq(lines.Text()) {
			switch b, err := hex.DecodeString(text); {
			case err != nil || len(b) != len(kvcache.Key{}):
				return nil, usagef("%s, line %d: want a key of 64 hexadecimal digits", path, number)
			case len(keys) == proto.MaxLookupKeys:
				return nil, usagef("%s has more than %d keys", path, proto.MaxLookupKeys)
			default:
				keys = append(keys, kvcache.Key(b))
			}
		}
	}
	if err := lines.Err(); err != nil {
		return nil, usagef("%s: %w", path, err)
	} else if len(keys) == 0 {
		return nil, usagef("%s has no key", path)
	}
	return keys, nil
}
