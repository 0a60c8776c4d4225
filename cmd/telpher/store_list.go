package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/telpher-io/telpher/cmd/telpher/internal/store"
)

// A field's value is shown in at most shownBytes, of which up to leadBytes are the same in all identities.
const shownBytes, leadBytes = 72, 24

type storeListCommand struct {
	StoreDir
	Identity *string `arg:"" optional:"" help:"List this identity's chunks: a digest, the start of one, or a model's name."`
}

type identityList struct {
	Identities []store.Identity `json:"identities"`
}

type chunkList struct {
	Identity string            `json:"identity"`
	Model    string            `json:"model"`
	Fields   map[string]string `json:"fields"`
	Chunks   []store.Chunk     `json:"chunks"`
}

func (c *storeListCommand) Run(ctx context.Context, out *output) error {
	if c.Identity != nil {
		return c.listChunks(ctx, out)
	}
	var identities []store.Identity
	if err := c.use(ctx, func(s *store.Store) (err error) { identities, err = s.Measure(ctx); return err }); err != nil {
		return err
	}
	return out.report(identityList{identities}, func(w io.Writer) {
		fmt.Fprintln(w, "identity\tchunks\tsize\tstored data\tplain\tratio\tlast written\tmodel")
		for _, id := range identities {
			fmt.Fprintf(w, "%s\t%d\t%v\t%s\t%s\t%s\n", id.Digest, id.Chunks, byteSize(id.Bytes), sizeColumns(id.Sizes), id.Written.Format(time.DateTime), asText(id.Model))
		}
		for _, kin := range store.ByModel(identities) {
			showDifferences(w, kin)
		}
	})
}

func showDifferences(w io.Writer, kin []*store.Identity) {
	if len(kin[0].Differs) > 0 {
		fmt.Fprintf(w, "\nThe identities of %s differ in:\n", asText(kin[0].Model))
	}
	for _, name := range kin[0].Differs {
		title, skipped := asText(excerpt(name, 0)), sharedStart(kin, name)
		for _, id := range kin {
			if value, has := id.Fields[name]; has {
				fmt.Fprintf(w, "  %s\t%.12s\t%s\n", title, id.Digest, asText(excerpt(value, skipped)))
				title = ""
			}
		}
	}
}

// sharedStart returns how many bytes of a field's values can be left out, so that their first difference shows.
func sharedStart(kin []*store.Identity, name string) (bytes int) {
	var values []string
	for _, id := range kin {
		if value, has := id.Fields[name]; has {
			values = append(values, value)
		}
	}
	first, last := slices.Min(values), slices.Max(values)
	for first != last && bytes < len(first) && first[bytes] == last[bytes] {
		bytes++
	}
	if bytes < shownBytes-leadBytes {
		return 0
	}
	return bytes - leadBytes
}

// excerpt returns a text from a place on, in whole characters.
func excerpt(text string, from int) string {
	whole := func(at int) int {
		for back := 1; at > 0 && at < len(text) && !utf8.RuneStart(text[at]) && back < utf8.UTFMax; back++ {
			at--
		}
		return at
	}
	if to := whole(from + shownBytes); to < len(text) {
		text = text[:to] + "…"
	}
	if from > 0 {
		text = "…" + text[whole(from):]
	}
	return text
}

func (c *storeListCommand) listChunks(ctx context.Context, out *output) error {
	var id store.Identity
	var chunks []store.Chunk
	err := c.use(ctx, func(s *store.Store) (err error) {
		if id, err = s.Find(*c.Identity); err == nil {
			chunks, err = s.Chunks(ctx, id)
		}
		return err
	})
	if err != nil {
		return err
	}
	return out.report(chunkList{id.Digest, id.Model, id.Fields, chunks}, func(w io.Writer) {
		inShares := slices.ContainsFunc(chunks, func(c store.Chunk) bool { return c.Namespace != chunks[0].Namespace })
		endRow := func(share string) {
			if inShares {
				fmt.Fprint(w, "\t", share)
			}
			fmt.Fprintln(w)
		}
		fmt.Fprint(w, "key\tparent\tgroup\tranks\tsize\tstored data\tplain\tratio\twritten")
		endRow("share")
		for _, c := range chunks {
			fmt.Fprintf(w, "%s\t%.12s\t%d\t%d of %d\t%v\t%s\t%s",
				c.Key, cmp.Or(c.Parent, "-"), c.Group, c.Files, c.Ranks, byteSize(c.Bytes), sizeColumns(c.Sizes), c.Written.Format(time.DateTime))
			endRow(c.Namespace[len(c.Namespace)/2:])
		}
	})
}

func sizeColumns(s store.Sizes) string {
	if s.Ratio == 0 {
		return "-\t-\t-"
	}
	return fmt.Sprintf("%v\t%v\t%.2f", byteSize(s.StoredBytes), byteSize(s.PlainBytes), s.Ratio)
}
