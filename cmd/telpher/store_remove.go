package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
)

// ErasingFlags are those of the commands that reach into a running server.
type ErasingFlags struct {
	StoreDir
	Server string `path:"file" placeholder:"SOCKET" help:"Server to remove from too. Default: the one that has the directory, at the path that it was given."`
}

type storeTrimCommand struct {
	ErasingFlags
	Capacity byteSize `required:"" placeholder:"SIZE" help:"Disk space that the directory may take afterwards. 0 empties a running server's RAM too."`
}

func (c *storeTrimCommand) Run(ctx context.Context, out *output) error {
	if c.Capacity > 0 && c.Server != "" {
		return usagef("--server is for --capacity 0: any other only makes room on the disk")
	}
	return c.remove(ctx, out, func(s *store.Store) (*store.Removal, error) {
		if c.Capacity == 0 {
			owners := s.Reach(ctx, c.Server)
			defer owners.Close()
			return s.Empty(ctx, owners)
		}
		if s.InUse() {
			fmt.Fprintln(os.Stderr, "telpher: this only makes room. A running cache keeps its copies in RAM, which store rm and --capacity 0 remove.")
		}
		return s.Trim(ctx, int64(c.Capacity))
	})
}

type storeRemoveCommand struct {
	ErasingFlags
	Identity string `arg:"" help:"A digest, the start of one, or a model's name, as store ls shows them."`
	All      bool   `help:"Remove every identity that fits, such as all of a model's."`
}

func (c *storeRemoveCommand) Run(ctx context.Context, out *output) error {
	return c.remove(ctx, out, func(s *store.Store) (*store.Removal, error) {
		owners := s.Reach(ctx, c.Server)
		defer owners.Close()
		identities, err := s.FindAll(c.Identity, owners)
		if err != nil {
			return nil, errors.Join(err, remaining(owners.Unreached))
		}
		if err := store.OnlyOne(c.Identity, identities); err != nil && !c.All {
			return nil, fmt.Errorf("%w, or --all", err)
		}
		return s.Remove(ctx, owners, store.PreferModel(c.Identity, identities)...)
	})
}

// remove reports what work has removed, also when it failed halfway.
func (d StoreDir) remove(ctx context.Context, out *output, work func(*store.Store) (*store.Removal, error)) error {
	var r *store.Removal
	err := d.use(ctx, func(s *store.Store) (err error) { r, err = work(s); return err })
	if r == nil {
		return err
	}
	return cmp.Or(errors.Join(err, remaining(r.Remains)), out.report(r, func(w io.Writer) {
		for _, path := range r.Kept {
			fmt.Fprintf(w, "kept %s: not a Telpher file\n", asText(path))
		}
		fmt.Fprintf(w, "\tchunks\tsize\nremoved\t%d\t%v\nleft\t%d\t%v\n", r.RemovedChunks, byteSize(r.RemovedBytes), r.Chunks, byteSize(r.Bytes))
		if r.ForeignBytes > 0 {
			fmt.Fprintf(w, "not Telpher's\t\t%v\n", byteSize(r.ForeignBytes))
		}
		if r.RemovedRAMChunks > 0 {
			fmt.Fprintf(w, "Removed from the server's RAM: %d.\n", r.RemovedRAMChunks)
		}
	}))
}

func remaining(places []string) error {
	if len(places) == 0 {
		return nil
	}
	return fmt.Errorf("the chunks may still be served:\n  %s", strings.Join(places, "\n  "))
}
