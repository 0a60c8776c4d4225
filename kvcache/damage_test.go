package kvcache_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func flipByte(s *site, path string, offset int) {
	content := testutil.Must(os.ReadFile(path))(s)
	content[offset] ^= 0x10
	testutil.Check(s, os.WriteFile(path, content, 0o600))
}

func TestDamagedFilesFailAlone(t *testing.T) {
	// Two pieces, and padding after the data.
	identity := kvcache.Identity{Model: "m", Groups: []kvcache.Group{{PageBytes: []int64{300_001}, ChunkBlocks: 2}}}
	const fileBytes = 4*KiB + 147*4*KiB
	everywhere(t, func(s *site) {
		keys := prompt("a", 12)
		damages := []struct {
			name   string
			damage func(path string)
			want   error
		}{
			{"nothing", func(string) {}, nil},
			{"a byte of data", func(p string) { flipByte(s, p, 5000) }, kvcache.ErrCorrupt},
			{"a byte of the last piece", func(p string) { flipByte(s, p, 590_000) }, kvcache.ErrCorrupt},
			{"a byte of padding", func(p string) { flipByte(s, p, fileBytes-1) }, kvcache.ErrCorrupt},
			{"an unused byte of the header", func(p string) { flipByte(s, p, 4000) }, kvcache.ErrCorrupt},
			{"the version", func(p string) { flipByte(s, p, 8) }, kvcache.ErrCorrupt},
			{"cut short", func(p string) { testutil.Check(s, os.Truncate(p, fileBytes-1)) }, kvcache.ErrCorrupt},
			{"emptied", func(p string) { testutil.Check(s, os.Truncate(p, 0)) }, kvcache.ErrCorrupt},
			{"extended", func(p string) { testutil.Check(s, os.Truncate(p, fileBytes+1)) }, kvcache.ErrCorrupt},
			{"another chunk's file", func(p string) {
				testutil.Check(s, os.WriteFile(p, testutil.Must(os.ReadFile(s.fileOf(keys[0])))(s), 0o600))
			}, kvcache.ErrCorrupt},
			{"deleted", func(p string) { testutil.Check(s, os.Remove(p)) }, kvcache.ErrNotFound},
			{"nothing either", func(string) {}, nil},
		}
		s.openDir(kvcache.Options{})
		e := s.attach(identity, 0, len(keys))
		e.store(keys)
		s.openDir(kvcache.Options{})
		e.reattach()
		match := e.lookup(keys, kvcache.LookupOptions{Hold: time.Hour})
		testutil.Equal(s, "hits", match.Prefix, len(keys))
		for i, d := range damages {
			d.damage(s.fileOf(keys[i]))
		}

		results, _ := e.tryLoad(e.chunks(keys))
		for i, d := range damages {
			if d.want == nil {
				testutil.Check(s, results[i].Err)
			} else {
				testutil.WantError(s, results[i].Err, d.want, keys[i].String(), s.dir)
			}
		}
		testutil.Equal(s, "the next lookup", e.tiers(keys), "rnnnnnnnnnnr")
		testutil.Equal(s, "corrupt and missing", [2]int64{s.stats().CorruptParts, s.stats().MissingParts}, [2]int64{9, 1})

		e.store(keys)
		match.Release()
		s.openDir(kvcache.Options{})
		e.reattach()
		e.load(keys, kvcache.Disk)
	})
}

func TestOpeningRemovesOnlyItsOwnUnfinishedFiles(t *testing.T) {
	everywhere(t, func(s *site) {
		opts := kvcache.Options{CapacityBytes: MiB}
		s.openDir(opts)
		e, keys := s.attach(model(), 0, 30), prompt("a", 1)
		e.store(keys)
		s.flush()
		path := s.fileOf(keys[0])
		unfinished, foreign := path+".1f.tmp", []string{path + ".bak", filepath.Join(filepath.Dir(path), "notes.tmp"), filepath.Join(s.dir, "x.kv")}
		for _, name := range append(foreign, unfinished) {
			testutil.Check(s, os.WriteFile(name, []byte("x"), 0o600))
		}
		s.openDir(opts)
		e.reattach()
		e.store(prompt("b", 30))
		s.flush()
		for _, name := range foreign {
			testutil.Must(os.Stat(name))(s)
		}
		for _, name := range []string{unfinished, path} {
			_, err := os.Stat(name)
			testutil.WantError(s, err, os.ErrNotExist)
		}
	})
}
