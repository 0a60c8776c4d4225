package owner

import "time"

// A fullness ranks directories for new files. A fuller one gets none while there is a better
// one, even a busy one: a full drive fails fastest, so it would otherwise draw most writes.
type fullness int

const (
	hasRoom fullness = iota
	// mustEvict is for a directory at its floor of free space.
	mustEvict
	// refusing is for one that has just failed a write for lack of space.
	refusing
)

func (d *dir) fullness() fullness {
	switch {
	case time.Until(d.refusesUntil) > 0:
		return refusing
	case d.full:
		return mustEvict
	}
	return hasRoom
}

// leastFullness looks at the directories that are up.
func (o *Owner) leastFullness() fullness {
	least := refusing
	for _, d := range o.dirs {
		if d.state == up {
			least = min(least, d.fullness())
		}
	}
	return least
}

// dirFor returns the directory for an entry's next file, or nil if the write has to wait.
// A chunk's ranks share one directory, so that a failed drive costs as few chunks as possible.
func (o *Owner) dirFor(e *entry) *dir {
	free := func(d *dir) bool { return d.state == up && d.writings < o.config.Threads }
	if e.onDisk != 0 || e.fileUsers > 0 {
		if d := o.dirs[e.dir]; d.state == down || free(d) {
			return d
		}
		return nil
	}
	load := func(d *dir) int64 { return d.usedBytes + int64(d.writings) }
	var best *dir
	least := o.leastFullness()
	for _, d := range o.dirs {
		if free(d) && d.fullness() <= least && (best == nil || load(d) < load(best)) {
			best = d
		}
	}
	return best
}

// redirect is for a write that found no space. It queues it once more if another directory may have some, and reports whether it did.
func (o *Owner) redirect(w *write) bool {
	w.dir.refusesUntil = time.Now().Add(o.config.retryPause())
	if w.redirected || w.entry.onDisk != 0 || o.leastFullness() == refusing {
		return false
	}
	w.dir.writings--
	o.writer.runningBytes -= w.resident.bytes
	o.writer.allowance += float64(w.resident.bytes)
	w.dir, w.redirected = nil, true
	o.writer.protected.push(&w.place)
	return true
}
