package kvcache

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// announceTime bounds the wait for the owner's answer. An announcement that is slower still counts.
const announceTime = time.Second

// record describes the identity to people, and its split to other engines.
func (n *Namespace) record() proto.Record {
	id := &n.identity
	r := proto.Record{Digest: n.digest, Label: n.label}
	fields := map[string]string{"model": id.Model, "weights": id.Weights, "data_type": id.DataType}
	if id.described() {
		r.Split = id.split().String()
	} else {
		fields["ranks"] = strconv.Itoa(id.Ranks)
	}
	for i, g := range id.Groups {
		fields[fmt.Sprint("group.", i)] = g.describe(id.Ranks)
	}
	for name, value := range id.Extra {
		fields["extra."+name] = value
	}
	r.Fields = proto.FieldsOf(fields)
	return r
}

// describe says all that the digest has of a group.
func (g *Group) describe(ranks int) string {
	if g.described() {
		layers := spellRuns(g.Layers, 1, func(run []int) string { return fmt.Sprintf("%d-%d", run[0], run[len(run)-1]) })
		return fmt.Sprintf("layers=%s heads=%d row_bytes=%d chunk_rows=%d", layers, g.Heads, g.RowBytes, g.ChunkRows)
	}
	pages := spellRuns(g.PageBytes, 0, func(run []int64) string { return fmt.Sprintf("%dx%d", len(run), run[0]) })
	return fmt.Sprintf("page_bytes=%s chunk_blocks=%d parts=%d", pages, g.ChunkBlocks, g.storedRanks(ranks))
}

// spellRuns lists numbers, and has spell shorten each run of them that goes by a step.
func spellRuns[T int | int64](numbers []T, step T, spell func(run []T) string) string {
	var words []string
	for length := 1; len(numbers) > 0; numbers, length = numbers[length:], 1 {
		for length < len(numbers) && numbers[length] == numbers[length-1]+step {
			length++
		}
		if length == 1 {
			words = append(words, fmt.Sprint(numbers[0]))
		} else {
			words = append(words, spell(numbers[:length]))
		}
	}
	return strings.Join(words, ",")
}

// announce tells this session and every later one of a record, and does not wait.
func (c *Cache) announce(r proto.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch i := slices.IndexFunc(c.records, func(last proto.Record) bool { return last.Digest == r.Digest && last.Split == r.Split }); {
	case i < 0:
		c.records = append(slices.Delete(c.records, 0, max(len(c.records)+1-proto.MaxOpenRecords, 0)), r)
	case c.records[i].Equal(&r):
		return
	default:
		c.records[i] = r
	}
	if c.link != nil {
		c.announceOn(c.link, r)
	}
}

// announceOn is called with the mutex held, on the current link.
func (c *Cache) announceOn(l *link, records ...proto.Record) {
	done := make(chan struct{})
	before := l.announced.Swap(&done)
	l.users.Go(func() {
		defer close(done)
		for _, r := range records {
			ctx, cancel := context.WithTimeout(l.life, announceTime)
			// After any other failure the record is on its way, or goes to the next session.
			if err := l.Announce(ctx, r); errors.Is(err, ErrLimit) {
				c.log.Warn("the cache keeps no record of this engine, so engines of other shapes will not find its chunks", "identity", r.Digest, "error", err)
			}
			cancel()
		}
		if before != nil {
			<-*before
		}
	})
}

// awaitAnnounced waits until the owner has had its time to answer the announcements so far, or ctx ends.
func (l *link) awaitAnnounced(ctx context.Context) {
	select {
	case <-*l.announced.Load():
	case <-ctx.Done():
	}
}
