package gpu

// InUse keeps allocations from being unmapped under the work that touches them.
type InUse []*allocation

// Keep makes Free and the device's Close wait for Release. It fails if either has begun.
func Keep(lists ...[]Memory) (InUse, error) {
	var kept InUse
	for _, list := range lists {
		for i, m := range list {
			if i > 0 && m.of == list[i-1].of {
				continue
			}
			if err := m.of.life.enter("memory"); err != nil {
				kept.Release()
				return nil, err
			}
			kept = append(kept, m.of)
		}
	}
	return kept, nil
}

// Release undoes Keep.
func (kept InUse) Release() {
	for _, a := range kept {
		a.life.leave()
	}
}

// Hold is Keep for one Memory that has not been checked, so that the CPU can touch its bytes.
func (m Memory) Hold() (release func(), err error) {
	if !m.live() {
		return nil, m.whyDead()
	}
	kept, err := Keep([]Memory{m})
	return kept.Release, err
}

// Enter is Hold without an allocation, for memory that is held often. If it reports true, the caller has to Leave.
// The zero Memory has nothing to lose, and admits everyone.
func (m Memory) Enter() bool { return m.of == nil || m.of.life.enter("memory") == nil }

// Leave undoes Enter.
func (m Memory) Leave() {
	if m.of != nil {
		m.of.life.leave()
	}
}
