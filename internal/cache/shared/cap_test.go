package shared_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"math/rand/v2"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

const writerVariable = "SHARED_TEST_WRITER"

var (
	writersFlag = flag.Int("writers", 4, "processes in TestCapHoldsForSeveralProcesses")
	samplesFlag = flag.Int("samples", 40, "measurements of the full directory in that test")
)

type writerSpec struct {
	Dir           string
	CapacityBytes int64
	NFS           bool
}

// writeFlatOut writes chunks of two ranks, many of which other processes write too, and reads some.
func writeFlatOut(text string) error {
	var spec writerSpec
	if err := json.Unmarshal([]byte(text), &spec); err != nil {
		return err
	}
	options := shared.Options{Dir: spec.Dir, CapacityBytes: spec.CapacityBytes, Beat: time.Second}
	if spec.NFS {
		options.FS = newNFSClient()
	}
	h, err := open(context.Background(), options)
	if err != nil {
		return err
	}
	threads, ctx := errgroup.WithContext(context.Background())
	for range 4 {
		threads.Go(func() error {
			for {
				p := part(rand.Int())
				if rand.IntN(4) == 0 {
					p = part(int(time.Now().UnixMilli()))
				}
				p.Shelf.Ranks = 2
				for p.Rank = range uint8(2) {
					if err := h.write(ctx, p); err != nil && !errors.Is(err, proto.ErrDropped) {
						return err
					}
				}
				if err := h.read(ctx, p); err != nil && !errors.Is(err, proto.ErrNotFound) {
					return err
				}
			}
		})
	}
	return threads.Wait()
}

func startWriter(t *testing.T, spec writerSpec) *exec.Cmd {
	writer := exec.CommandContext(t.Context(), testutil.Must(os.Executable())(t))
	writer.Env, writer.Stderr = append(os.Environ(), writerVariable+"="+string(testutil.Must(json.Marshal(spec))(t))), os.Stderr
	writer.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	testutil.Check(t, writer.Start())
	t.Cleanup(func() { _ = writer.Wait() }) // It has been killed.
	return writer
}

// freeze stops all writers, so that the directory can be measured at one instant.
func freeze(t *testing.T, writers []*exec.Cmd) (thaw func()) {
	for _, w := range writers {
		testutil.Check(t, w.Process.Signal(syscall.SIGSTOP))
	}
	for _, w := range writers {
		var status syscall.WaitStatus
		testutil.Must(syscall.Wait4(w.Process.Pid, &status, syscall.WUNTRACED, nil))(t)
		want(t, status.Stopped(), "a writer has ended")
	}
	return func() {
		for _, w := range writers {
			testutil.Check(t, w.Process.Signal(syscall.SIGCONT))
		}
	}
}

func TestCapHoldsForSeveralProcesses(t *testing.T) {
	const capacity = 32 * MiB
	dir, writers := t.TempDir(), make([]*exec.Cmd, *writersFlag)
	for i := range writers {
		writers[i] = startWriter(t, writerSpec{dir, capacity, i%2 == 0})
	}
	limit := int64(capacity + capacity/shared.SlackDivisor + len(writers)*2*fileBytes)
	seen := map[string]bool{}
	var most, sum, samples int64
	// Sampling goes on until the directory has turned over several times.
	for began := time.Now(); samples < int64(*samplesFlag) || len(seen) < 4*capacity/fileBytes; time.Sleep(30 * time.Millisecond) {
		want(t, time.Since(began) < 2*time.Minute, "only %d files have been written", len(seen))
		thaw := freeze(t, writers)
		usage := measure(t, dir)
		thaw()
		want(t, usage.DiskBytes <= limit, "the directory takes %d bytes, over the limit of %d", usage.DiskBytes, limit)
		for _, path := range usage.Files {
			seen[path] = true
		}
		if most = max(most, usage.DiskBytes); len(seen) > capacity/fileBytes {
			sum += usage.DiskBytes
			if samples++; samples == 10 {
				testutil.Check(t, writers[0].Process.Kill())
				writers[0] = startWriter(t, writerSpec{dir, capacity, true})
			}
		}
	}
	t.Logf("%d files seen; the directory took %.3f of its cap at most, and %.3f on average", len(seen), float64(most)/capacity, float64(sum/samples)/capacity)
	want(t, most > capacity*3/4, "the directory never took more than %d bytes", most)
}

func TestChunkLargerThanTheCapEvictsNothing(t *testing.T) {
	h, wide := start(t, shared.Options{Dir: t.TempDir(), CapacityBytes: MiB}), part(9)
	h.fill(t, 0, 1)
	wide.Shelf.Ranks = 64
	err := h.write(t.Context(), wide)
	want(t, errors.Is(err, proto.ErrDropped) && h.has(t, 0), "got %v", err)
}

func TestUseByOneHostCountsForAnother(t *testing.T) {
	dir := t.TempDir()
	folder := drive.NewFolder(vfs.OS{}, dir)
	first := start(t, shared.Options{Dir: dir, CapacityBytes: 4 * MiB})
	first.fill(t, 0, 100)
	for n := range 100 {
		long := time.Now().Add(time.Duration(n-1000) * time.Second)
		testutil.Check(t, os.Chtimes(folder.Path(part(n)), long, long))
	}
	// Its census has the chunk as the first victim, and its cache has the old time.
	writer := start(t, shared.Options{Dir: dir, CapacityBytes: 4 * MiB, FS: newNFSClient()})
	testutil.Eventually(t, "the census", func() bool { return writer.usedBytes() > 0 })
	first.Tier.(tier.Toucher).Touch(shelf, []proto.Key{part(0).Key})
	testutil.Eventually(t, "the touch", func() bool {
		return time.Since(testutil.Must(os.Stat(folder.Path(part(0))))(t).ModTime()) < time.Minute
	})
	writer.fill(t, 100, 170)
	want(t, first.has(t, 0) && !first.has(t, 1), "the chunk in use: %v; the one after it: %v", first.has(t, 0), first.has(t, 1))
}

func TestCostDoesNotGrowWithTheDirectory(t *testing.T) {
	callsPerWrite := func(files int) float64 {
		client := newNFSClient()
		h := start(t, shared.Options{Dir: t.TempDir(), CapacityBytes: int64(files) * fileBytes, FS: client})
		h.fill(t, 0, files)
		before := client.calls.Load()
		h.fill(t, files, 2*files)
		return float64(client.calls.Load()-before) / float64(files)
	}
	small, large := callsPerWrite(128), callsPerWrite(2048)
	t.Logf("calls for each write: %.1f among 128 files, and %.1f among 2048", small, large)
	want(t, large < 1.25*small, "the cost has grown")
}
