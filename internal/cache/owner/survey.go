package owner

import (
	"context"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// surveys bring the records that other hosts have given a backend, of the identities that are open here. No lookup waits for one.
type surveys struct {
	// unsurveyed are the identities that wait. The first is being surveyed if surveying is set.
	unsurveyed []proto.Stem
	surveying  bool
	nextRound  moment
}

// survey queues an identity, unless it waits already.
func (t *openTier) survey(of proto.Stem) {
	if t.recorder == nil || t.dir != nil || t.state != up || slices.Contains(t.unsurveyed, of) {
		return
	}
	if t.unsurveyed = append(t.unsurveyed, of); !t.surveying {
		t.surveying = true
		t.owner.perform(t, 0, func(error) {}, t.runSurveys)
	}
}

// surveyAll is a backend's part of a tick.
func (t *openTier) surveyAll() {
	o := t.owner
	if t.now() < t.nextRound {
		return
	}
	t.nextRound = t.now() + t.level.rarity*o.config.Stall
	maps.DeleteFunc(t.filed, func(name proto.RecordName, f *filing) bool { return !f.busy && o.identities.find(name) == nil })
	for _, id := range o.identities.sorted() {
		// An opaque identity's survey can only show that its own record has gone, which is not worth a bucket's price.
		if id.open() && (!t.level.billed || id.mostTrusted().Described()) {
			t.survey(id.namespace.Stem())
		}
	}
}

func (t *openTier) runSurveys(op *operation) {
	known := &t.owner.identities
	for len(t.unsurveyed) > 0 && t.state == up && op.ctx.Err() == nil {
		listed, err := t.listRecords(op, new(t.unsurveyed[0]))
		if err != nil {
			t.nextRound = min(t.nextRound, t.now()+t.owner.config.Stall)
		}
		for _, r := range slices.Backward(listed[:min(len(listed), proto.MaxSplits)]) {
			if known.find(r.Name) != nil {
				continue
			} else if found := t.readRecord(op, r.Name); found != nil {
				known.learn(*found)
			}
		}
		t.unsurveyed = t.unsurveyed[1:]
		known.heard.Raise()
	}
	if len(t.unsurveyed) > 0 {
		t.nextRound = 0
	}
	t.unsurveyed, t.surveying = nil, false
	known.heard.Raise()
}

// hearOthers waits, as long as a lookup would, for the records that the tiers have of an identity which a client has announced.
// A further client of a known record only waits for what is under way.
func (o *Owner) hearOthers(ctx context.Context, of proto.Stem, news bool) {
	ctx, cancel := o.scheduler.WithTimeout(ctx, searchTime)
	defer cancel()
	for _, t := range o.tiers.all {
		if news {
			t.survey(of)
		}
	}
	for _, t := range o.tiers.all {
		if exchanger, ok := t.Tier.(tier.Exchanger); ok && news {
			o.outside(func() { exchanger.Exchange(ctx) })
		}
	}
	awaited := func(t *openTier) bool {
		return t.state == scanning && !t.dir.recordsScanned || t.state == up && slices.Contains(t.unsurveyed, of)
	}
	for slices.ContainsFunc(o.tiers.all, awaited) {
		if o.await(ctx, o.identities.heard.Next()) != nil {
			return
		}
	}
}
