package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
	"github.com/telpher-io/telpher/internal/cache/seal"
)

type storeRekeyCommand struct {
	StoreDir
	KeyFile string `env:"TELPHER_KEY_FILE" required:"" path:"file" placeholder:"FILE" help:"The new key, and on further lines the old ones. Running servers have to know the new one already."`
	Remove  bool   `help:"Remove the files that are not encrypted, or whose key is not in that file."`
}

func (c *storeRekeyCommand) Run(ctx context.Context, out *output) error {
	keys, err := seal.Load(c.KeyFile)
	if err != nil {
		return err
	} else if !keys.Encrypts() {
		return usagef("the first line of %s is \"none\", and files cannot be decrypted in place", c.KeyFile)
	}
	var r *store.Rekeying
	err = c.use(ctx, func(s *store.Store) (err error) { r, err = s.Rekey(ctx, keys, c.Remove); return err })
	if r == nil {
		return err
	} else if err == nil && len(r.Others) > 0 {
		err = fmt.Errorf("files remain that --remove would give up: %s", byKey(r.Others))
	}
	return cmp.Or(err, out.report(r, func(w io.Writer) {
		fmt.Fprintf(w, "Files under key %s: %d. Changed now: %d. Removed: %d.\n", r.KeyID, r.Files, r.Changed, r.Removed)
	}))
}

// byKey words the numbers of files under each key.
func byKey(files map[string]int) string {
	var counts []string
	for _, id := range slices.Sorted(maps.Keys(files)) {
		counts = append(counts, fmt.Sprintf("%d under key %s", files[id], id))
	}
	return strings.Replace(strings.Join(counts, ", "), "under key none", "not encrypted", 1)
}
