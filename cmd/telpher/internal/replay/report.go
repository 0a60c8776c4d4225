package replay

import (
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/telpher-io/telpher/internal/units"
	"github.com/telpher-io/telpher/kvcache"
)

// A Report is the outcome of a replay. Counts are of chunks.
type Report struct {
	Device     string  `json:"device"`
	Model      string  `json:"model"`
	Identity   string  `json:"identity"`
	Ranks      int     `json:"ranks"`
	ChunkBytes int64   `json:"chunk_bytes"`
	Ratio      float64 `json:"ratio"`
	Seconds    float64 `json:"seconds"`

	Requests    int64   `json:"requests"`
	References  int64   `json:"references"`
	Hits        int64   `json:"hits"`
	HitRate     float64 `json:"hit_rate"`
	StoredBytes int64   `json:"stored_bytes"`
	LoadedBytes int64   `json:"loaded_bytes"`
	Corrupt     int64   `json:"corrupt"`
	Mismatches  int64   `json:"mismatches"`
	Declined    int64   `json:"declined"`
	Lost        int64   `json:"lost"`
	// DroppedWrites counts parts.
	DroppedWrites int64 `json:"dropped_writes"`

	RAM  Tier `json:"ram"`
	Disk Tier `json:"disk"`
	// These are nil unless the cache has the tier.
	Peer   *Tier `json:"peer,omitempty"`
	Shared *Tier `json:"shared,omitempty"`
	S3     *Tier `json:"s3,omitempty"`

	Lookup Timing `json:"lookup"`
	Load   Timing `json:"load"`
	Store  Timing `json:"store"`
}

// A Tier is what one tier did. Through a server, its evictions are every client's.
type Tier struct {
	CapacityBytes int64   `json:"capacity_bytes"`
	Hits          int64   `json:"hits"`
	HitRate       float64 `json:"hit_rate"`
	Evictions     int64   `json:"evictions"`
}

// A Timing is the time that requests spent in one of the cache's operations, over those that needed it.
type Timing struct {
	Seconds     float64 `json:"seconds"`
	GBPerSecond float64 `json:"gb_per_second,omitempty"`
	P50         float64 `json:"p50_ms"`
	P90         float64 `json:"p90_ms"`
	P99         float64 `json:"p99_ms"`

	samples []time.Duration
}

func newReport(device, identity string, shape Shape, stats kvcache.Stats) *Report {
	return &Report{
		Device: device, Model: shape.Model.Name, Identity: identity, Ranks: shape.Ranks, ChunkBytes: shape.ChunkBytes(),
		RAM: Tier{CapacityBytes: stats.RAMCapacityBytes}, Disk: Tier{CapacityBytes: stats.DiskCapacityBytes},
		Peer: backendTier(stats.Peer), Shared: backendTier(stats.Shared), S3: backendTier(stats.S3),
	}
}

func backendTier(stats kvcache.TierStats) *Tier {
	if !stats.Enabled {
		return nil
	}
	return &Tier{CapacityBytes: stats.CapacityBytes}
}

// tiers is indexed by kvcache.Tier.
func (r *Report) tiers() []*Tier {
	return []*Tier{kvcache.RAM: &r.RAM, kvcache.Disk: &r.Disk, kvcache.Peer: r.Peer, kvcache.Shared: r.Shared, kvcache.S3: r.S3}
}

func (r *Report) countHit(tier kvcache.Tier) {
	r.Hits++
	r.LoadedBytes += r.ChunkBytes
	// A server may have restarted with other tiers.
	if t := r.tiers()[tier]; t != nil {
		t.Hits++
	}
}

func (r *Report) finish(elapsed time.Duration, before, after kvcache.Stats) {
	r.Seconds = elapsed.Seconds()
	rate := func(hits int64) float64 { return float64(hits) / float64(max(r.References, 1)) }
	r.HitRate = rate(r.Hits)
	for _, t := range r.tiers() {
		if t != nil {
			t.HitRate = rate(t.Hits)
		}
	}
	// A server that restarted counts from 0 again.
	r.RAM.Evictions = max(0, after.RAMEvictions-before.RAMEvictions)
	r.Disk.Evictions = max(0, after.DiskEvictions-before.DiskEvictions)
	if r.Shared != nil {
		r.Shared.Evictions = max(0, after.Shared.Evictions-before.Shared.Evictions)
	}
	plain := after.StoredBytes + after.LoadedBytes - before.StoredBytes - before.LoadedBytes
	encoded := after.StoredEncodedBytes + after.LoadedEncodedBytes - before.StoredEncodedBytes - before.LoadedEncodedBytes
	if r.Ratio = 1; plain > encoded && encoded > 0 {
		r.Ratio = float64(plain) / float64(encoded)
	}
	dropped := func(s kvcache.Stats) int64 { return s.DroppedWrites + s.Shared.DroppedWrites + s.S3.DroppedWrites }
	r.DroppedWrites = max(0, dropped(after)-dropped(before))
	r.Lookup.finish(0)
	r.Load.finish(r.LoadedBytes)
	r.Store.finish(r.StoredBytes)
}

func (t *Timing) add(spent time.Duration) {
	if spent > 0 {
		t.samples = append(t.samples, spent)
		t.Seconds += spent.Seconds()
	}
}

func (t *Timing) finish(bytes int64) {
	if len(t.samples) == 0 {
		return
	}
	slices.Sort(t.samples)
	percentile := func(p int) float64 { return float64(t.samples[(len(t.samples)*p-1)/100]) / 1e6 }
	t.P50, t.P90, t.P99 = percentile(50), percentile(90), percentile(99)
	t.GBPerSecond = float64(bytes) / 1e9 / t.Seconds
}

// WriteText describes the report, with tabs between columns.
func (r *Report) WriteText(w io.Writer) {
	ranks := ""
	if r.Ranks > 1 {
		ranks = fmt.Sprintf(" over %d ranks", r.Ranks)
	}
	fmt.Fprintf(w, "Replayed %s requests on %s in %.1f s, with chunks of %s (model %q%s).\n\n",
		humanize.Comma(r.Requests), r.Device, r.Seconds, units.Size(r.ChunkBytes), r.Model, ranks)

	r.writeTiers(w)

	fmt.Fprintln(w, "\nstep\tdata\tGB/s\tp50 ms\tp90 ms\tp99 ms")
	r.Lookup.writeRow(w, "lookup", 0)
	r.Load.writeRow(w, "load", r.LoadedBytes)
	r.Store.writeRow(w, "store", r.StoredBytes)

	fmt.Fprintln(w)
	if r.Ratio > 1 {
		fmt.Fprintf(w, "Chunks were compressed by %.2f. The rates are of plain bytes.\n", r.Ratio)
	}
	if r.Declined > 0 {
		fmt.Fprintf(w, "The cache declined %s chunks, to keep others that it values more.\n", humanize.Comma(r.Declined))
	}
	if r.Lost > 0 {
		fmt.Fprintf(w, "%s chunks were found beyond this host, but could not be had when they were loaded.\n", humanize.Comma(r.Lost))
	}
	if r.DroppedWrites > 0 {
		fmt.Fprintf(w, "%s parts got no file.\n", humanize.Comma(r.DroppedWrites))
	}
	fmt.Fprintf(w, "Checked every loaded byte: %s mismatches, %s chunks refused as damaged.\n", humanize.Comma(r.Mismatches), humanize.Comma(r.Corrupt))
}

func (r *Report) writeTiers(w io.Writer) {
	fmt.Fprintln(w, "tier\tsize\thits\thit rate\tevictions")
	rows := 0
	for i, t := range r.tiers() {
		if kind := kvcache.Tier(i); t != nil && (kind != kvcache.Disk || t.CapacityBytes > 0) {
			t.writeRow(w, kind.String())
			rows++
		}
	}
	total := "all"
	if rows == 2 {
		total = "both"
	}
	if rows > 1 {
		fmt.Fprintf(w, "%s\t\t%s\t%.1f%%\n", total, humanize.Comma(r.Hits), 100*r.HitRate)
	}
}

func (t *Tier) writeRow(w io.Writer, name string) {
	capacity, evictions := "-", "-"
	if t.CapacityBytes > 0 {
		capacity, evictions = units.Size(t.CapacityBytes), humanize.Comma(t.Evictions)
	}
	fmt.Fprintf(w, "%s\t%s\t%s\t%.1f%%\t%s\n", name, capacity, humanize.Comma(t.Hits), 100*t.HitRate, evictions)
}

func (t *Timing) writeRow(w io.Writer, name string, bytes int64) {
	if len(t.samples) == 0 {
		return
	}
	moved := "\t"
	if bytes > 0 {
		moved = fmt.Sprintf("%s\t%.2f", units.Size(bytes), t.GBPerSecond)
	}
	fmt.Fprintf(w, "%s\t%s\t%.3f\t%.3f\t%.3f\n", name, moved, t.P50, t.P90, t.P99)
}
