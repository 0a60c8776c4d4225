package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxListedTenants bounds the unnamed ones in a status.
const maxListedTenants = 1000

// Status implements proto.Session.
func (c *Client) Status(context.Context) (proto.Status, error) {
	status := c.owner.Status()
	status.Clients--
	return status, nil
}

// Status describes the cache.
func (o *Owner) Status() proto.Status {
	status, unnamed := o.status()
	larger := func(a, b proto.TenantStatus) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Tenant, b.Tenant))
	}
	slices.SortFunc(unnamed, larger)
	status.Tenants = append(status.Tenants, unnamed[:min(len(unnamed), maxListedTenants)]...)
	slices.SortFunc(status.Tenants, larger)
	slices.SortStableFunc(status.Models, func(a, b proto.ModelStatus) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return status
}

// status takes the mutex itself.
func (o *Owner) status() (status proto.Status, unnamed []proto.TenantStatus) {
	o.mu.Lock()
	defer o.mu.Unlock()
	status = proto.Status{
		Version: o.config.Version, UptimeSeconds: o.momentOf(o.scheduler.Now()).Seconds(), Clients: int64(o.clients.connected),
		Tiers: o.tierStatus(), Models: o.modelStatus(), Misses: map[string]int64{},
	}
	for miss := proto.NeverStored; miss < proto.ServerDown; miss++ {
		status.Misses[miss.String()] = o.departures.misses[miss]
	}
	var rest holdings
	var candidates []*account
	// Only those that can be among the largest are described, so that many small ones cost little.
	floor := int64(-1)
	for _, a := range o.tenants.byTag {
		if a.lasting() {
			status.Tenants = append(status.Tenants, o.tenantStatus(a))
		} else if rest, status.UnnamedTenants = rest.plus(a.holdings), status.UnnamedTenants+1; a.bytes() > floor {
			candidates = append(candidates, a)
		}
		if len(candidates) == 2*maxListedTenants {
			slices.SortFunc(candidates, func(a, b *account) int { return cmp.Compare(b.bytes(), a.bytes()) })
			candidates, floor = candidates[:maxListedTenants], candidates[maxListedTenants-1].bytes()
		}
	}
	for _, a := range candidates {
		unnamed = append(unnamed, o.tenantStatus(a))
	}
	status.Unnamed = describeUsage(rest, o.tenants.unnamed)
	return status, unnamed
}

func (h holdings) bytes() int64 { return h.ramBytes + h.diskBytes }

func describeUsage(h holdings, u usage) proto.Usage {
	return proto.Usage{
		Chunks: h.chunks, Bytes: h.bytes(), RAMBytes: h.ramBytes, DiskBytes: h.diskBytes, Ratio: float64(u.storedPlainBytes) / float64(max(u.storedBytes, 1)),
		Hits: u.hits, Misses: u.misses, HitRate: float64(u.hits) / float64(max(u.hits+u.misses, 1)), SavedSeconds: u.saved.Seconds(),
	}
}

func (o *Owner) tenantStatus(a *account) proto.TenantStatus {
	return proto.TenantStatus{
		Tenant: a.tag.String(), Named: a.named, Label: a.Label, Usage: describeUsage(a.holdings, a.usage),
		RAMQuotaBytes: a.RAMBytes, DiskQuotaBytes: a.DiskBytes, TTLSeconds: a.TTL.Seconds(),
		Pins: int64(o.pins.byTenant[a.tag].Parts), PinnedBytes: o.pins.byTenant[a.tag].Bytes,
	}
}

func (o *Owner) modelStatus() []proto.ModelStatus {
	type sum struct {
		place int
		holdings
		usage
	}
	models, sums := []proto.ModelStatus{}, map[string]*sum{}
	for _, id := range o.identities.sorted() {
		stem := id.namespace.Stem().String()
		name := cmp.Or(id.name(), stem)
		if sums[name] == nil {
			sums[name], models = &sum{place: len(models)}, append(models, proto.ModelStatus{Model: name})
		}
		s := sums[name]
		s.holdings = s.plus(id.holdings)
		s.add(id.usage)
		models[s.place].Identities, models[s.place].Usage = append(models[s.place].Identities, stem), describeUsage(s.holdings, s.usage)
	}
	return models
}

func (o *Owner) tierStatus() []proto.TierStatus {
	all := []proto.TierStatus{{Tier: proto.RAM.String(), State: "up", Bytes: o.config.RAMBytes - o.ram.space.FreeBytes(), CapacityBytes: o.config.RAMBytes}}
	for _, t := range o.tiers.all {
		s := proto.TierStatus{Tier: t.level.label.String(), State: [...]string{up: "up", scanning: "indexing", down: "down"}[t.state], Problem: t.problem()}
		if d := t.dir; d != nil {
			s.Path, s.Bytes, s.CapacityBytes = o.config.Dirs[d.number], d.usedBytes+d.files.OverheadBytes(), o.config.CapacityBytes
		} else if capped, ok := t.Tier.(tier.Capped); ok {
			s.Path = o.config.SharedDir
			s.Bytes, s.CapacityBytes, _ = capped.Usage()
		}
		if group, ok := t.Tier.(tier.Group); ok {
			s.Members, _ = group.Members()
		}
		all = append(all, s)
	}
	return all
}

func (t *openTier) problem() string {
	if t.state == down && t.failure != nil {
		return t.failure.Error()
	} else if t.writesPaused() {
		return "it takes no writes: " + t.writeFailure.Error()
	}
	if group, ok := t.Tier.(tier.Group); ok && group.Stale() {
		return "this host is out of touch with who its members are"
	} else if ok {
		if known, down := group.Members(); down > 0 {
			return fmt.Sprintf("%d of its %d members do not answer", down, known)
		}
	}
	return ""
}
