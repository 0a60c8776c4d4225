package owner

import (
	"context"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// spread has the peers erase too, and reports the other hosts that are known and are no peers.
func (f *erasure) spread(ctx context.Context) {
	for _, t := range f.owner.tiers.all {
		if spreader, spreads := t.Tier.(tier.Spreader); spreads {
			err := f.owner.attempt(ctx, nil, func(op *operation) error {
				var theirs tier.Erased
				what := proto.Erasure{Selection: f.Selection, Everything: f.Everything, Reach: proto.OwnTiers, Time: f.Time}
				f.owner.outside(func() { theirs = spreader.Spread(op.ctx, what, op.progress) })
				f.report.Add("", theirs.Erased)
				f.peers = theirs.Sharers
				return context.Cause(op.ctx)
			})
			if err != nil {
				f.leave(t, err)
			}
		} else if _, shared := t.Tier.(tier.Sharer); shared && t.state != down {
			if err := f.owner.attempt(ctx, t, func(op *operation) error { return f.leaveSharers(op, t) }); err != nil {
				f.leave(t, err)
			}
		}
	}
}

// noteSharers adds the other hosts that a tier has now, if the erasure is meant for them too.
func (f *erasure) noteSharers(op *operation, t *openTier) error {
	sharer, shared := t.Tier.(tier.Sharer)
	if !shared || f.Reach != proto.Everywhere {
		return nil
	}
	var others []uint32
	err := op.call(func() (err error) { others, err = sharer.Others(op.ctx, op.progress); return err })
	f.sharers[t] = slices.Compact(slices.Sorted(slices.Values(append(others, f.sharers[t]...))))
	return err
}

// leaveSharers reports the other hosts of a shared directory or a bucket that have not erased as peers.
func (f *erasure) leaveSharers(op *operation, t *openTier) error {
	err := f.noteSharers(op, t)
	if others := slices.DeleteFunc(slices.Clone(f.sharers[t]), func(number uint32) bool { return slices.Contains(f.peers, number) }); len(others) > 0 {
		f.report.Leavef("other hosts that share the %s (%d), which keep what they have in RAM and in their own directories: run this on each, with --this-host", t.level.noun, len(others))
	}
	return err
}
