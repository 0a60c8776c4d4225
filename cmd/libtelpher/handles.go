package main

// #include "telpher.h"
import "C"

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/kvcache"
)

// handles maps each number given to C to its object. Numbers only rise, so a stale one is known as such.
var (
	handles    sync.Map
	lastHandle atomic.Uint64
)

type object interface{ kind() string }

// A closer takes time to end, and ends through telpher_close.
type closer interface {
	close(ctx context.Context) error
}

// A flusher has work that telpher_flush waits for.
type flusher interface{ flush() *job }

// A freer ends at once, through telpher_free.
type freer interface{ free() }

// create serves a call that makes an object, and gives the caller its handle.
func create(out *C.telpher_handle, build func() (object, error)) C.telpher_status {
	return serve(func() error {
		if out == nil {
			return invalidf("the pointer that is to receive the handle is NULL")
		}
		*out = 0
		o, err := build()
		if err == nil {
			*out = register(o)
		}
		return err
	})
}

func register(o object) C.telpher_handle {
	handle := C.telpher_handle(lastHandle.Add(1))
	handles.Store(handle, o)
	return handle
}

// find returns the object of a handle, which has to be a T. wanted describes T.
func find[T any](handle C.telpher_handle, wanted string) (found T, err error) {
	o, live := handles.Load(handle)
	if !live {
		if handle == 0 || uint64(handle) > lastHandle.Load() {
			return found, invalidf("%d is not a handle: want that of %s", handle, withArticle(wanted))
		}
		return found, gone(wanted)
	}
	found, ok := o.(T)
	if !ok {
		return found, invalidf("handle %d is of %s: want that of %s", handle, withArticle(o.(object).kind()), withArticle(wanted))
	}
	return found, nil
}

// take is find, and ends the handle. Of several callers at once, one succeeds.
func take[T any](handle C.telpher_handle, wanted string) (T, error) {
	found, err := find[T](handle, wanted)
	if err != nil {
		return found, err
	}
	if _, first := handles.LoadAndDelete(handle); !first {
		return found, gone(wanted)
	}
	return found, nil
}

func withArticle(noun string) string {
	if strings.ContainsAny(noun[:1], "aeiou") {
		return "an " + noun
	}
	return "a " + noun
}

func gone(what string) error {
	return fmt.Errorf("%w: the %s has been closed or freed", kvcache.ErrClosed, what)
}

//export telpherFlush
func telpherFlush(handle C.telpher_handle, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		f, err := find[flusher](handle, "cache, endpoint or agent")
		if err != nil {
			return nil, err
		}
		return f.flush(), nil
	})
}

//export telpherClose
func telpherClose(handle C.telpher_handle, timeout C.int64_t, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		if timeout < 0 {
			return nil, invalidf("a timeout of %d ns for closing, which always has a limit", timeout)
		}
		c, err := take[closer](handle, "cache, worker, agent, region or endpoint")
		if err != nil {
			return nil, err
		}
		return startTask(int64(timeout), func(ctx context.Context) error {
			err := c.close(ctx)
			if _, again := c.(*region); again && err != nil {
				handles.Store(handle, c)
			}
			return err
		}), nil
	})
}

//export telpherFree
func telpherFree(handle C.telpher_handle) C.telpher_status {
	return serve(func() error {
		f, err := take[freer](handle, "namespace, subscription, list, listing, job or hold")
		if err == nil {
			f.free()
		}
		return err
	})
}
