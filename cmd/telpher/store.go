package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
	"github.com/telpher-io/telpher/internal/cache/seal"
)

type storeCommand struct {
	Stat   storeStatCommand   `cmd:"" help:"Count a directory's chunks and their disk space."`
	Ls     storeListCommand   `cmd:"" help:"List a directory's identities, or the chunks of one."`
	Verify storeVerifyCommand `cmd:"" help:"Check every file against its checksums, and decode it."`
	Rekey  storeRekeyCommand  `cmd:"" help:"Put encrypted files under the first key of a key file, so that its others can go."`
	Trim   storeTrimCommand   `cmd:"" help:"Remove the oldest chunks until the directory fits a capacity."`
	Rm     storeRemoveCommand `cmd:"" help:"Remove the chunks of one identity, however they are split, and have a running server forget them in all its tiers."`
}

// StoreDir is the argument that every store command has. The parser sees only exported embedded types.
type StoreDir struct {
	Dir string `arg:"" path:"file" help:"The cache's directory, as given to --dir or --shared-dir. Servers may be using it."`
}

// use runs work on the directory, with progress shown meanwhile.
func (d StoreDir) use(ctx context.Context, work func(*store.Store) error) error {
	var shown progress
	defer shown.end()
	s, err := store.Open(ctx, d.Dir, shown.stage)
	if err != nil {
		return err
	}
	return work(s)
}

type storeStatCommand struct{ StoreDir }

func (c *storeStatCommand) Run(ctx context.Context, out *output) error {
	var sum store.Summary
	if err := c.use(ctx, func(s *store.Store) error { sum = s.Stat(); return nil }); err != nil {
		return err
	}
	return out.report(sum, func(w io.Writer) {
		fmt.Fprintf(w, "chunks\t%d\ndisk space\t%v\nidentities\t%d\n", sum.Chunks, byteSize(sum.Bytes), sum.Identities)
		if sum.Partial > 0 {
			fmt.Fprintf(w, "chunks that lack a rank\t%d\n", sum.Partial)
		}
		if sum.Temporary > 0 {
			fmt.Fprintf(w, "unfinished files\t%d\n", sum.Temporary)
		}
		if sum.Owners > 0 {
			fmt.Fprintf(w, "owners that share it\t%d\n", sum.Owners)
		}
		if sum.ForeignBytes > 0 {
			fmt.Fprintf(w, "not Telpher's\t%v\n", byteSize(sum.ForeignBytes))
		}
	})
}

type storeVerifyCommand struct {
	StoreDir
	Remove  bool   `help:"Remove the damaged files."`
	KeyFile string `env:"TELPHER_KEY_FILE" path:"file" placeholder:"FILE" help:"Keys with which to authenticate and decode encrypted files too. Without them, only their checksums are checked."`
}

func (c *storeVerifyCommand) Run(ctx context.Context, out *output) error {
	keys, err := seal.Load(c.KeyFile)
	if err != nil {
		return err
	}
	var verdict store.Verdict
	if err := c.use(ctx, func(s *store.Store) (err error) { s.UseKeys(keys); verdict, err = s.Verify(ctx); return err }); err != nil {
		return err
	}
	var failure error
	if c.Remove {
		failure = verdict.RemoveDamaged()
	}
	switch {
	case failure != nil:
	case verdict.Corrupt > 0:
		failure = fmt.Errorf("damaged chunks: %d", verdict.Corrupt)
	case verdict.CorruptRecords > 0:
		failure = fmt.Errorf("damaged records: %d", verdict.CorruptRecords)
	case keys != nil && len(verdict.Unopened) > 0:
		failure = fmt.Errorf("%s lacks the key of some files: %s", c.KeyFile, byKey(verdict.Unopened))
	}
	return cmp.Or(out.report(verdict, func(w io.Writer) {
		for _, damage := range verdict.Damaged {
			fate := "damaged"
			if damage.Removed {
				fate = "removed"
			}
			fmt.Fprintf(w, "%s %s: %s\n", fate, asText(damage.Path), damage.Reason)
		}
		fmt.Fprintf(w, "Chunks read: %d. Damaged: %d.\n", verdict.Chunks, verdict.Corrupt)
		if len(verdict.Unopened) > 0 {
			fmt.Fprintf(w, "Only the checksums were checked of files whose key is not in a --key-file: %s.\n", byKey(verdict.Unopened))
		}
	}), failure)
}

// asText quotes a name that has anything in it which a terminal or a table would act on.
func asText(name string) string {
	if quoted := strconv.Quote(name); name == "" || quoted[1:len(quoted)-1] != name {
		return quoted
	}
	return name
}
