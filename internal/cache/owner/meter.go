package owner

import "time"

const (
	// meterMemory is about how much busy time a rate is averaged over.
	meterMemory = time.Second
	// A rate is forgotten after meterExpiry. Otherwise a caller who declines a slow
	// tier would never give it the loads that show it to be fast again.
	meterExpiry = time.Minute
)

// A meter measures a tier's rate over the time in which it had work. It counts plain
// bytes, since those are all that a caller knows of the chunks that it might load.
type meter struct {
	active int
	since  time.Time
	bytes  float64
	busy   time.Duration
	// measured is when bytes last arrived.
	measured time.Time
}

func (m *meter) start(now time.Time) {
	if m.active++; m.active == 1 {
		m.since = now
		if now.Sub(m.measured) > meterExpiry {
			m.bytes, m.busy = 0, 0
		}
	}
}

func (m *meter) stop(now time.Time, bytes int64) {
	m.active--
	m.busy += now.Sub(m.since)
	m.since = now
	if bytes > 0 {
		m.bytes += float64(bytes)
		m.measured = now
	}
	if m.busy > 2*meterMemory {
		m.bytes *= float64(meterMemory) / float64(m.busy)
		m.busy = meterMemory
	}
}

// rate returns bytes a second, or 0 without a recent measurement.
func (m *meter) rate(now time.Time) float64 {
	if m.busy == 0 || now.Sub(m.measured) > meterExpiry {
		return 0
	}
	return m.bytes / m.busy.Seconds()
}
