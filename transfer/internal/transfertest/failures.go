package transfertest

import (
	"context"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func stoppedTarget(r *rig) {
	for _, d := range directions {
		r.run("during "+string(d), func(r *rig) {
			t := r.startTraffic(d)
			r.there.stop()
			time.Sleep(brief / 5)
			t.stop(context.DeadlineExceeded)
			t.failsWith(context.DeadlineExceeded)
			t.local.fill(markerSeed)
			r.there.resume()
			r.works()
			isLeftAlone(t.local, t.remote)
		})
		r.run("before "+string(d), func(r *rig) { r.postToStopped(d) })
	}
}

func (r *rig) postToStopped(d direction) {
	local, remote := r.pair(1 << 20)
	r.check(d.post(r.ctx, r.endpoint, local.Span(0, 1), remote.Span(0, 1), quietly).Wait(r.ctx))
	r.there.stop()
	ctx := r.ctx
	if r.setup.FinishesAlone != Always {
		ctx = r.briefly()
	}
	err := d.post(ctx, r.endpoint, local.all(), remote.all(), quietly).Wait(r.ctx)
	if r.fails(err, nil, context.DeadlineExceeded); !r.setup.FinishesAlone.allows(err == nil) {
		r.Errorf("the request ended with %v, which Differences.FinishesAlone rules out", err)
	}
	local.fill(markerSeed)
	r.fails(r.endpoint.Notify(r.ctx, nil).Wait(r.briefly()), context.DeadlineExceeded, transfer.ErrUnreachable)
	r.there.resume()
	r.works()
	isLeftAlone(local, remote)
}

func silentTarget(r *rig) {
	r.startInitiator(shortSilence)
	t := r.startTraffic(toLocal)
	r.there.stop()
	t.failsWith(transfer.ErrUnreachable)
	t.local.fill(markerSeed)
	r.there.resume()
	r.works()
	isLeftAlone(t.local, t.remote)
}

func killedTarget(r *rig) {
	t := r.startTraffic(toLocal)
	r.there.kill()
	t.failsWith(transfer.ErrUnreachable)
	t.local.fill(markerSeed)
	isLeftAlone(t.local)
}

// flooded turns the rig round: it returns a region of this process that the peer keeps writing.
func (r *rig) flooded() buffer {
	theirs := r.there.create(r.setup.Memory, 4<<20, transfer.LocalOnly, remoteSeed)
	ours := r.here.create(r.setup.Memory, theirs.Size(), transfer.WriteOnly, localSeed)
	r.there.connect(r.here, r.setup.Path)
	r.there.must(flood{put{theirs.Key, ours.Key}})
	return ours
}

func stoppedInitiator(r *rig) {
	ours := r.flooded()
	r.there.stop()
	closing := deregister{Block: ours.id, Mark: true}
	if r.setup.HoldsRegions != Never {
		closing.Timeout = brief
	}
	_, err := r.here.do(closing)
	if r.fails(err, nil, context.DeadlineExceeded); !r.setup.HoldsRegions.allows(err != nil) {
		r.Errorf("Region.Close returned %v, which Differences.HoldsRegions rules out", err)
	}
	if r.there.resume(); err != nil {
		r.here.must(deregister{Block: ours.id, Mark: true})
	}
	r.works()
	isLeftAlone(ours)
}

func closesOnStoppedInitiator(r *rig) {
	ours := r.flooded()
	r.there.stop()
	first := r.agent.Close(r.briefly())
	if r.fails(first, nil, context.DeadlineExceeded); !r.setup.HoldsRegions.allows(first != nil) {
		r.Errorf("Agent.Close returned %v, which Differences.HoldsRegions rules out", first)
	}
	if first == nil {
		ours.fill(markerSeed)
		r.there.resume()
		isLeftAlone(ours)
		return
	}
	// A success would say that the memory is safe.
	r.fails(r.agent.Close(r.ctx), first)
	r.there.resume()
	r.there.must(finish{})
	r.here.host.agent = nil
	r.check(r.here.host.block(ours.id).free())
}

func killedInitiator(r *rig) {
	ours := r.flooded()
	r.there.kill()
	r.here.must(deregister{Block: ours.id, Mark: true})
	isLeftAlone(ours)
}

func restartedPeer(r *rig) {
	local, old := r.pair(4096)
	list := r.prepare(spans(local.all()), spans(old.all()))
	r.check(list.Put(r.ctx, wholeList, quietly).Wait(r.ctx))
	r.there.kill()
	r.there.start()
	renewed := r.there.create(r.setup.Memory, old.Size(), transfer.ReadWrite, remoteSeed)
	r.check(r.reconnected(func() error { return r.endpoint.Notify(r.ctx, nil).Wait(r.ctx) }))
	r.fails(r.put(local.all(), old.all()), transfer.ErrStale)
	r.fails(list.Put(r.ctx, wholeList, quietly).Wait(r.ctx), transfer.ErrStale)
	r.fails(r.endpoint.FetchAdd(r.ctx, old.Key, 0, 1).Wait(r.ctx), transfer.ErrStale)
	renewed.holds(remoteSeed)
	r.check(r.put(local.all(), renewed.all()))
	renewed.holds(localSeed)
}

func latePeer(r *rig) {
	r.there.must(finish{})
	_, err := r.agent.Connect(r.ctx, r.there.address, transfer.EndpointOptions{Path: r.setup.Path})
	r.fails(err, transfer.ErrUnreachable)
	for range 2 {
		r.fails(r.endpoint.Notify(r.ctx, nil).Wait(r.ctx), transfer.ErrUnreachable)
	}
	r.there.start()
	r.check(r.endpoint.Notify(r.ctx, nil).Wait(r.ctx))
	r.works()
	r.endpoint = r.connect(r.there.address, r.setup.Path)
	r.works()
}

func cutLink(t *testing.T, setup Setup) {
	hosts := testutil.NewHosts(t, 2)
	var nodes []*node
	for _, h := range hosts {
		p := testutil.Must(startProcess(h.Enter))(t)
		nodes = append(nodes, newNode(t, p, start{Setup: setup.Name, Name: h.IP, Listen: h.IP + ":0", Silence: shortSilence}))
	}
	initiator, target := nodes[0], nodes[1]
	local := initiator.create(setup.Memory, 1<<20, transfer.LocalOnly, localSeed)
	// Another host cannot map even the memory that is made for sharing.
	remote := target.create(Shared, local.Size(), transfer.ReadWrite, remoteSeed)
	initiator.connect(target, "")
	transfers := func(seed int) {
		t.Helper()
		local.fill(seed)
		var err error
		if !eventually(func() bool { _, err = initiator.do(put{local.Key, remote.Key}); return err == nil }) {
			t.Fatal(err)
		}
		remote.holds(seed)
	}
	transfers(localSeed)
	hosts[1].Cut(t)
	_, err := initiator.do(put{local.Key, remote.Key})
	testutil.WantOneOf(t, err, transfer.ErrUnreachable)
	hosts[1].Mend(t)
	transfers(3)
}
