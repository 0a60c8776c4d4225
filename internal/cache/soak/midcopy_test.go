package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

// Pages of this size are never packed, so on a GPU nothing but DMA carries them.
const copyPageBytes = 1 << 20

// copyOnCue is the victim's side of TestKillsInMidCopy.
func (a *actor) copyOnCue(conversation int) error {
	ctx, e := context.Background(), a.ranks[0]
	chunks := e.place(a.random, keys(conversation, 1))
	if err := errors.Join(e.compute(chunks), e.worker.WaitReady(ctx)); err != nil {
		return err
	}
	fmt.Println(0)
	if _, err := os.Stdin.Read(make([]byte, 1)); err != nil {
		return err
	}
	running, err := e.worker.Store(ctx, chunks, kvcache.JobOptions{Wait: true})
	if err == nil {
		_, err = running.Wait(ctx)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, os.Stdin)
	}
	return err
}

// TestKillsInMidCopy kills clients while their bytes are arriving in the arena, which holds
// just one chunk. The survivor's store waits for the very same extents, so whatever a
// dead client's copy wrote after the server had reused them would be in the survivor's chunk.
//
// The test watches the end of each page of the arena. A kill is in mid-copy if
// some had arrived before it was sent, and some had not when it had been.
func TestKillsInMidCopy(t *testing.T) {
	devicetest.Open(t, *deviceFlag)
	pages, ahead := 32, 1
	if large() {
		pages, ahead = 256, 4
	}
	m := model{kvcache.Identity{Model: "one chunk", Ranks: 1, Groups: []kvcache.Group{group(pages, copyPageBytes)}}, 1}
	s := newService(t, 0, "--ram", fmt.Sprint(pages*copyPageBytes), "--policy", "lru").start(t)
	watcher := testutil.Must(socket.Dial(t.Context(), s.socket))(t)
	defer watcher.Close()
	mapped := watcher.Arena()
	survivor := open(t.Context(), t, s.options(), *deviceFlag, m)
	testutil.Check(t, survivor.ranks[0].worker.WaitReady(t.Context()))
	memory := mapped.Slice(mapped.Segment(0))

	var victims []*process
	kills, midCopy, outlived := 0, 0, 0
	for ; midCopy < *copyKillsFlag; kills++ {
		testutil.Check(t, want(kills < 2**copyKillsFlag+30, "only %d of %d kills landed in mid-copy", midCopy, kills))
		// A GPU's client takes a second to start, so the next few start meanwhile.
		for len(victims) < kills+ahead {
			victims = append(victims, childSpec{Role: copier, Options: s.options(), Device: *deviceFlag, Model: m, Seed: uint64(2 * len(victims))}.start(t))
		}
		before, after, atLast := killInMidCopy(t, victims[kills], survivor, memory, 2*kills)
		if before > 0 && after < pages {
			midCopy++
		}
		if atLast > after {
			outlived++
		}
		t.Logf("of %d pages, %d had arrived before the kill, %d just after it, and %d at last", pages, before, after, atLast)
	}
	t.Logf("on %s, %d of %d kills landed in mid-copy, and %d copies were seen to go on after their kill", *deviceFlag, midCopy, kills, outlived)
}

// killInMidCopy returns how many of the victim's pages were seen before the kill, right after it, and at most.
func killInMidCopy(t *testing.T, victim *process, survivor *actor, memory []byte, conversation int) (before, after, atLast int) {
	e, theirs, ours := survivor.ranks[0], keys(conversation, 1), keys(conversation+1, 1)
	chunks := e.place(survivor.random, ours)
	testutil.Check(t, e.compute(chunks))
	var marks [][]byte
	for _, content := range e.pages(e.place(survivor.random, theirs)[0]) {
		marks = append(marks, content[copyPageBytes-16:])
	}
	arrived := func() (count int) {
		for i, mark := range marks {
			if bytes.HasSuffix(memory[:(i+1)*copyPageBytes], mark) {
				count++
			}
		}
		return count
	}

	victim.awaitReport(t, 0)
	testutil.Must(victim.stdin.Write([]byte{0}))(t)
	for wanted, began := 1+rand.IntN(len(marks)/4), time.Now(); before < wanted; before = arrived() {
		testutil.Check(t, want(time.Since(began) < patience, "the victim's copy does not arrive"))
	}
	testutil.Check(t, victim.Process.Kill())
	after = arrived()

	running := testutil.Must(e.worker.Store(t.Context(), chunks, kvcache.JobOptions{Wait: true}))(t)
	for done := false; !done; _, done = running.Poll() {
		atLast = max(atLast, after, arrived())
		time.Sleep(100 * time.Microsecond)
	}
	testutil.Must(running.Wait(t.Context()))(t)
	victim.kill(t)
	testutil.Check(t, e.wipe())
	testutil.Check(t, survivor.must(job{}, ours))
	testutil.Check(t, want(survivor.hits(t, theirs) == 0, "the victim's chunk has appeared"))
	return before, after, atLast
}
