package sim

import (
	"flag"
	"io"
	"maps"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/testutil"
)

var (
	seedFlag      = flag.Uint64("seed", 0, "the first seed of TestStorms")
	seedsFlag     = flag.Uint64("seeds", usualSeeds(), "how many seeds it runs")
	faultsFlag    = flag.Int64("faults", 0, "go on with further seeds until so many faults have been injected")
	keepGoingFlag = flag.Bool("keep-going", false, "go on after a seed has failed")
	traceFlag     = flag.Bool("story", false, "print each fault, and the owners' logs")
)

// usualSeeds is small under the race detector, which makes a world many times slower and has nothing to find on its one thread.
func usualSeeds() uint64 {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 2
	}
	return 16
}

// harmless are the faults that a correct program may not even notice. They are not counted towards -faults.
var harmless = []string{string(chaos.ShortRead), string(chaos.ShortWrite)}

func TestMain(m *testing.M) {
	debug.SetGCPercent(800) // A world is small, and makes much garbage.
	m.Run()
}

func TestStorms(t *testing.T) {
	t.Parallel()
	var trace io.Writer
	if *traceFlag {
		trace = os.Stdout
	}
	var mu sync.Mutex
	var total, steps, checked int64
	byKind, next := map[string]int64{}, *seedFlag
	// Each world has one thread, and shares nothing with the others.
	var threads sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		threads.Go(func() {
			mu.Lock()
			defer mu.Unlock()
			for (next < *seedFlag+*seedsFlag || total < *faultsFlag) && (*keepGoingFlag || !t.Failed()) {
				seed := next
				next++
				mu.Unlock()
				report, err := Run(seed, trace)
				if mu.Lock(); err != nil {
					t.Errorf("seed %d: %v\nreplay it with -run TestStorms -seed %[1]d -seeds 1 -story", seed, err)
				}
				steps, checked = steps+report.Steps, checked+report.CheckedBytes
				for kind, count := range report.Faults {
					if byKind[kind] += count; !slices.Contains(harmless, kind) {
						total += count
					}
				}
			}
		})
	}
	threads.Wait()
	t.Logf("%d seeds, %d steps, %d MiB loaded and checked, %d faults besides short reads and writes", next-*seedFlag, steps, checked>>20, total)
	for _, kind := range slices.Sorted(maps.Keys(byKind)) {
		t.Logf("%9d %s", byKind[kind], kind)
	}
	if kinds := len(faults) + len(chaos.Odds) + 5; *seedsFlag >= 16 && !t.Failed() && len(byKind) < kinds {
		t.Errorf("only %d of %d kinds of fault have struck", len(byKind), kinds)
	}
}

func TestASeedGivesOneHistory(t *testing.T) {
	histories := map[uint64]bool{}
	seeds := max(usualSeeds()/4, 1)
	for i := range seeds {
		seed := 6 + i
		var first, second strings.Builder
		report := testutil.Must(Run(seed, &first))(t)
		testutil.Equal(t, "the history's hash", testutil.Must(Run(seed, &second))(t).History, report.History)
		testutil.Equal(t, "the logs are the same", first.String() == second.String(), true)
		histories[report.History] = true
	}
	testutil.Equal(t, "different histories", uint64(len(histories)), seeds)
}
