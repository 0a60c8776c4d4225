package tcp

import (
	"sync"
	"time"
)

// An eagerMutex tries for a while before it sleeps. A request's streams all start at the same moment. One that slept
// would be woken on the holder's processor, which stays busy with a frame, and so would hold the whole request up.
type eagerMutex struct {
	sync.Mutex
	spin time.Duration
}

func (m *eagerMutex) Lock() {
	if m.TryLock() {
		return
	}
	for began := time.Now(); time.Since(began) < m.spin; {
		if m.TryLock() {
			return
		}
	}
	m.Mutex.Lock()
}
