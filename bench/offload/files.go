package offload

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	plainThreads    = 16
	plainPieceBytes = 1 << 20
	// A pass takes this many prompts in turn through an arena that holds one less, so each is cold when its turn comes.
	passPrompts = 3
)

// fileSamples is what passes over one workload have measured.
type fileSamples struct {
	ours, plain, plainAlone pair
	oneChunk, onePlainChunk bench.Samples
}

func (s *suite) bufferedFiles(w workload) error {
	// The first pass has the system find its page cache, and is not counted.
	m, err := s.files(w, 0, s.pick(1, 0), s.pick(2, 1))
	if err != nil {
		return err
	}
	size := w.bytes()
	s.add("files store "+w.name, m.ours.store.Rate(size), "GB/s", "plain writes from the arena, 16 threads", m.plain.store.Rate(size))
	s.add("files load "+w.name, m.ours.load.Rate(size), "GB/s", "plain reads into the arena, 16 threads", m.plain.load.Rate(size))
	s.add("one chunk from files "+w.name, m.oneChunk.In(time.Millisecond), "ms", "plain read, one thread", m.onePlainChunk.In(time.Millisecond))
	return nil
}

func (s *suite) directFiles(w workload) error {
	// A quarter of the prompt keeps a disk busy for long enough.
	w = w.share(4)
	m, err := s.files(w, unix.O_DIRECT, 0, 1)
	if errors.Is(err, unix.EINVAL) {
		fmt.Fprintf(s.Progress, "direct %s: not measured, since %s refuses direct I/O\n", w.name, s.Dir)
		return nil
	} else if err != nil {
		return err
	}
	const disk = "plain direct I/O, the faster of 1 and 16 threads"
	size := w.bytes()
	s.add("direct store "+w.name, m.ours.store.Rate(size), "GB/s", disk, max(m.plain.store.Rate(size), m.plainAlone.store.Rate(size)))
	s.add("direct load "+w.name, m.ours.load.Rate(size), "GB/s", disk, max(m.plain.load.Rate(size), m.plainAlone.load.Rate(size)))
	return nil
}

func (s *suite) files(w workload, flags, warmUps, passes int) (*fileSamples, error) {
	dir := filepath.Join(s.Dir, "files")
	defer os.RemoveAll(dir)
	opts := kvcache.Options{RAMBytes: (passPrompts - 1) * w.bytes(), Dirs: []string{dir}, DirectIO: flags != 0, Policy: "lru"}
	if err := needSpace(s.Dir, passPrompts*w.bytes()); err != nil {
		return nil, err
	}
	r, err := openRig(s.ctx, s.Device, w, opts)
	if err != nil {
		return nil, err
	}
	defer r.close()
	if err := r.makeArena(); err != nil {
		return nil, err
	}
	m := new(fileSamples)
	for pass := range warmUps + passes {
		if pass == warmUps {
			m = new(fileSamples)
		}
		err := steps(func() error { return r.cachePass(m, flags == 0) }, func() error { return removeFiles(dir) },
			func() error { return r.plainPass(m, dir, flags) })
		if err != nil {
			return nil, err
		}
	}
	return m, nil
}

// needSpace asks for twice the size, since a cache takes half of its file system at most.
func needSpace(dir string, size int64) error {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return err
	}
	if free, need := fs.Bavail*uint64(fs.Bsize), 2*uint64(size); free < need {
		return fmt.Errorf("%s has %s free, and this needs %s: name another with --dir", filepath.Dir(dir), humanize.IBytes(free), humanize.IBytes(need))
	}
	return nil
}

// cachePass stores prompts through Flush, and then loads each from its files.
func (r *rig) cachePass(m *fileSamples, singly bool) error {
	var list []func() error
	prompts := make([]prompt, passPrompts)
	for i := range prompts {
		prompts[i] = newPrompt(r.chunks())
		list = append(list, timed(&m.ours.store, func() error {
			return errors.Join(r.store(prompts[i]), r.cache.Flush(r.ctx))
		}))
	}
	for _, p := range prompts {
		list = append(list, r.reset, timed(&m.ours.load, func() error { return r.loadAll(p, kvcache.Disk) }), r.checkAll)
	}
	if singly {
		list = append(list, r.reset, func() error { return r.loadSingly(prompts[0][:min(16, r.chunks())], kvcache.Disk, &m.oneChunk) })
	}
	return steps(list...)
}

// plainPass writes and reads files of the same sizes with nothing else: no device, no checksum, no rename.
func (r *rig) plainPass(m *fileSamples, dir string, flags int) error {
	var writes, reads []func() error
	add := func(set, threads int, samples *pair) {
		writes = append(writes, timed(&samples.store, func() error { return r.plainIO(dir, set, r.chunks(), threads, flags|os.O_WRONLY|os.O_CREATE) }))
		reads = append(reads, timed(&samples.load, func() error { return r.plainIO(dir, set, r.chunks(), threads, flags) }))
	}
	for set := range passPrompts {
		add(set, plainThreads, &m.plain)
	}
	if flags != 0 {
		add(passPrompts, 1, &m.plainAlone)
	} else {
		reads = append(reads, timed(&m.onePlainChunk, func() error { return r.plainIO(dir, 0, 1, 1, flags) }))
	}
	return errors.Join(steps(append(writes, reads...)...), removeFiles(dir))
}

// plainIO writes or reads a set of files, each by one thread, from or to its own part of the arena.
func (r *rig) plainIO(dir string, set, files, threads, flags int) error {
	var group errgroup.Group
	group.SetLimit(threads)
	for i := range files {
		group.Go(func() error {
			file, err := os.OpenFile(filepath.Join(dir, fmt.Sprintf("plain-%d-%d", set, i)), flags, 0o600)
			if err != nil {
				return err
			}
			transfer := file.ReadAt
			if flags&os.O_WRONLY != 0 {
				transfer = file.WriteAt
			}
			for at := int64(0); at < r.chunkBytes() && err == nil; at += plainPieceBytes {
				_, err = transfer(r.arena.Slice(arena.Extent{Offset: int64(i)*r.chunkBytes() + at, Size: plainPieceBytes}), at)
			}
			return errors.Join(err, file.Close())
		})
	}
	return group.Wait()
}

// removeFiles empties dir of files, so that the system never starts writing old ones back during a later pass.
func removeFiles(dir string) error {
	var group errgroup.Group
	group.SetLimit(plainThreads)
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			group.Go(func() error { return os.Remove(path) })
		}
		return err
	})
	return errors.Join(err, group.Wait())
}
