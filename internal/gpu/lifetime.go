package gpu

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// A lifetime keeps a driver's object alive while calls are using it.
type lifetime struct {
	mu       sync.Mutex // orders enter against end
	ended    atomic.Bool
	users    sync.WaitGroup
	released sync.Once
}

// enter admits a user, who must leave. what names the object in the error.
func (l *lifetime) enter(what string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended.Load() {
		return Closed(what)
	}
	l.users.Add(1)
	return nil
}

func (l *lifetime) leave() { l.users.Done() }

// end turns new users away, waits for the present ones and calls release.
// Later calls wait for the first and return nil.
func (l *lifetime) end(release func() error) (err error) {
	l.released.Do(func() {
		l.mu.Lock()
		l.ended.Store(true)
		l.mu.Unlock()
		l.users.Wait()
		err = release()
	})
	return err
}

// Closed says that an object was used after its end.
func Closed(what string) error { return fmt.Errorf("%s: %w", what, ErrClosed) }

type closer interface{ Close() error }

// owned is the set of objects of one type that a device has yet to release.
type owned struct {
	mu   sync.Mutex
	open map[closer]struct{}
}

func (o *owned) add(c closer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.open == nil {
		o.open = map[closer]struct{}{}
	}
	o.open[c] = struct{}{}
}

func (o *owned) remove(c closer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.open, c)
}

func (o *owned) closeAll() error {
	o.mu.Lock()
	open := slices.Collect(maps.Keys(o.open))
	o.mu.Unlock()
	var errs []error
	for _, c := range open {
		errs = append(errs, c.Close())
	}
	return errors.Join(errs...)
}
