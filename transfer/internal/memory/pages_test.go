package memory

import (
	"bytes"
	"math/rand/v2"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// emulate gives a rig of the host device the kernels of pages.cuh.
func emulate(t *testing.T, r *Rig) {
	library := filepath.Join(t.TempDir(), "pages.so")
	flags := []string{"-std=c++17", "-O1", "-shared", "-fPIC", "-fno-exceptions", "-o", library}
	testutil.Need(t, "cc", testutil.Compile("c++", "", flags...))
	testutil.Check(t, testutil.Compile("c++", `#include "testdata/pages.cc"`, flags...))
	var runBlock func(block, threads int, args []uint64, count int)
	purego.RegisterLibFunc(&runBlock, testutil.Must(purego.Dlopen(library, purego.RTLD_NOW))(t), "runBlock")
	kernels := map[string]device.HostKernel{}
	for name := range r.kernels() {
		kernels[name] = func(block int, grid device.Grid, args []any) error {
			words := make([]uint64, len(args))
			for i, arg := range args {
				if m, ok := arg.(device.Memory); ok {
					arg = m.Address()
				}
				words[i] = reflect.ValueOf(arg).Uint()
			}
			runBlock(block, grid.Threads, words, len(words))
			return nil
		}
	}
	testutil.Check(t, r.useModule(testutil.Must(r.device.LoadModule(device.Source{Host: kernels}))(t)))
}

func TestPagesByIndex(t *testing.T) {
	for _, driver := range []string{"host", "cuda"} {
		t.Run(driver, func(t *testing.T) {
			r := testutil.Must(newEngine(t).Rig(devicetest.Open(t, driver).Info().Name))(t)
			if !r.HasKernels() {
				emulate(t, r)
			}
			for _, size := range []int{1, 4096, MinTileBytes, 2*MinTileBytes + 5} {
				checkPages(t, r, size, 37, []string{"hh", "hd", "dh", "dd", "ah", "ha", "ad", "da", "rr", "hr", "rd"})
			}
			checkPages(t, r, 3, stepPages+9, []string{"hh", "da", "rh"})
		})
	}
}

// pick returns the indices in one of checkPages' ways. For all, it puts them in order.
func pick(pages *Pages, way byte, picked []int, upload func([]byte) device.Memory) (side Indices) {
	switch way {
	case 'a':
		for place := range picked {
			picked[place] = place
		}
		return side
	case 'd':
		return Indices{OnGPU: upload(bytesOf(picked))}
	case 'r':
		side.In = pages.Room(len(picked) + 1)
		side.Checked = side.In.Indices()[1:1]
	}
	for _, index := range picked {
		side.Checked = append(side.Checked, uint32(index))
	}
	return side
}

// checkPages copies count pages with each pair of indices: on the host, in the pages' own room, on the device, or all.
func checkPages(t *testing.T, r *Rig, size, count int, ways []string) {
	random, perSide, stride := rand.New(rand.NewPCG(1, 2)), count+3, size+3
	upload := func(b []byte) device.Memory {
		m := testutil.Must(r.device.Alloc(device.Local, int64(len(b))))(t)
		testutil.Check(t, r.bulk.Write(t.Context(), m, b))
		return m
	}
	model := testutil.RandomBytes(uint64(size), 2*perSide*stride)
	memory, got := upload(model), make([]byte, len(model))
	var addresses []uint64
	for page := range 2 * perSide {
		addresses = append(addresses, uint64(memory.Address())+uint64(page*stride))
	}
	pages := testutil.Must(r.NewPages(addresses, perSide, int64(size)))(t)
	defer pages.Close()
	for round, way := range ways {
		var picked [2][]int
		var sides [2]Indices
		for i := range sides {
			picked[i] = random.Perm(perSide)[:count]
			sides[i] = pick(pages, way[i], picked[i], upload)
		}
		for _, index := range []int{perSide, -1, 1 << 32} {
			wrong, side := sides, round%2
			wrong[side].Checked, wrong[side].OnGPU = nil, upload(bytesOf(append(slices.Clone(picked[side][1:]), index)))
			testutil.WantError(t, pages.Copy(t.Context(), wrong, count, round%3 != 0), fault.ErrInvalid, []string{"local", "remote"}[side])
		}
		testutil.Check(t, pages.Copy(t.Context(), sides, count, round%3 == 0))
		for _, side := range sides {
			if side.In != nil {
				side.In.Release()
			}
		}
		for place := range count {
			from, to := model[picked[0][place]*stride:][:size], model[(perSide+picked[1][place])*stride:][:size]
			if round%3 == 0 {
				from, to = to, from
			}
			copy(to, from)
		}
		if testutil.Check(t, r.bulk.Read(t.Context(), got, memory)); !bytes.Equal(got, model) {
			t.Fatalf("%d pages of %d bytes, picked as %q, differ from the model", count, size, way)
		}
	}
}
