package transfertest

import (
	"errors"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

const (
	largestPair = 4 << 20
	guardBytes  = 512
)

func everyPair(r *rig) {
	for _, driver := range devicetest.Drivers {
		r.run(driver, func(r *rig) {
			Device(driver).need(r.T)
			kinds := []Memory{Heap, Shared, File}
			for _, kind := range devicetest.Kinds(r.T, testutil.Must(openQueue(driver))(r.T).Device()) {
				kinds = append(kinds, Memory{AllocOn, driver, kind})
			}
			if driver == "cuda" {
				kinds = append(kinds, Device(driver), Memory{Register, driver, device.Pinned})
			}
			r.pairsOf(kinds, driver == "host")
		})
	}
}

// pairsOf leaves out the pairs that have no device, unless plainToo.
func (r *rig) pairsOf(kinds []Memory, plainToo bool) {
	var locals, remotes []buffer
	for _, m := range kinds {
		locals = append(locals, r.here.create(m, largestPair+2*guardBytes, transfer.LocalOnly, localSeed))
		remotes = append(remotes, r.there.create(m, largestPair+2*guardBytes, transfer.ReadWrite, remoteSeed))
	}
	for round, d := range directions {
		firstSeed := 100 * (round + 1)
		sources, _ := ends(d, locals, remotes)
		for i, source := range sources {
			source.fill(firstSeed + i)
		}
		for i, local := range kinds {
			for j, remote := range kinds {
				if local.Driver == "" && remote.Driver == "" && !plainToo {
					continue
				}
				seed, _ := ends(d, firstSeed+i, firstSeed+j)
				r.within(string(d)+" "+local.String()+" "+remote.String(), func() {
					_, err := r.endpoint.Route(r.ctx, locals[i].Key, remotes[j].Key)
					if r.setup.carries(local, remote) || !errors.Is(err, transfer.ErrNoPath) {
						r.everySize(d, locals[i], remotes[j], seed)
					}
				})
			}
		}
	}
}

// everySize moves the largest size only once in each direction: a put with offsets, and a get without.
func (r *rig) everySize(d direction, local, remote buffer, seed int) {
	_, destination := ends(d, local, remote)
	for _, size := range []int64{0, 1, 4, 4096, 8192, largestPair} {
		for _, offset := range []struct{ local, remote int64 }{{0, 0}, {3, 257}} {
			if size == largestPair && (offset.local == 0) != (d == toLocal) {
				continue
			}
			// Between the markers of the largest lies the pattern of another pair.
			from, to := ends(d, offset.local, offset.remote)
			destination.node.must(write{Block: destination.id, Size: to + min(size, 16<<10), Seed: markerSeed})
			destination.node.must(write{Block: destination.id, Offset: to + size, Size: guardBytes, Seed: markerSeed})
			err := d.post(r.ctx, r.endpoint, local.Span(offset.local, size), remote.Span(offset.remote, size), quietly).Wait(r.ctx)
			if err != nil {
				r.Fatalf("%d bytes at %+v: %v", size, offset, err)
			}
			destination.startsWith(pattern(markerSeed, to), pattern(seed, from+size)[from:], pattern(markerSeed, guardBytes))
		}
	}
}

func bestPath(r *rig) {
	local, remote := r.pair(4096)
	demanded := testutil.Must(r.endpoint.Route(r.ctx, local.Key, remote.Key))(r.T)
	if want := (transfer.Route{Path: r.setup.Path, Reason: "demanded"}); demanded != want {
		r.Errorf("got %+v, want %+v", demanded, want)
	}
	r.endpoint = r.connect(r.there.address, "")
	best := testutil.Must(r.endpoint.Route(r.ctx, local.Key, remote.Key))(r.T)
	if best.Path != r.setup.Path {
		r.Errorf("the best route is %+v, want %s", best, r.setup.Path)
	}
	better := []transfer.Path{transfer.InProcess, transfer.SharedMemory, transfer.CUDAIPC}
	if at := slices.Index(better, best.Path); at >= 0 {
		better = better[:at]
	}
	for _, path := range better {
		r.explains(best.Reason, path)
	}
	r.works()
}

func (r *rig) explains(reason string, path transfer.Path) {
	r.Helper()
	if _, why, _ := strings.Cut(reason, string(path)+": "); why == "" || why[0] == ';' || strings.HasPrefix(why, "<nil>") {
		r.Errorf("%q does not say why %s is not taken", reason, path)
	}
}

// unavailablePath gives the target memory that the path cannot reach, if there is any.
func unavailablePath(r *rig) {
	free := r.connect(r.there.address, "")
	candidates := []Memory{Heap, File}
	if driver := r.setup.Memory.Driver; driver != "" {
		candidates = append(candidates, Memory{AllocOn, driver, device.Managed})
	}
	for _, m := range candidates {
		local := r.here.create(r.setup.Memory, 64<<10, transfer.LocalOnly, localSeed)
		remote := r.there.create(m, local.Size(), transfer.ReadWrite, remoteSeed)
		if !r.setup.carries(r.setup.Memory, m) {
			err := r.put(local.all(), remote.all())
			if r.fails(err, transfer.ErrNoPath); err != nil {
				r.explains(err.Error(), r.setup.Path)
			}
			remote.holds(remoteSeed)
			r.explains(testutil.Must(free.Route(r.ctx, local.Key, remote.Key))(r.T).Reason, r.setup.Path)
		}
		r.check(free.Put(r.ctx, local.all(), remote.all(), quietly).Wait(r.ctx))
		remote.holds(localSeed)
	}
	r.works()
}
