package main

// #include <stdlib.h>
// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/kvcache"
)

// tenantAt takes NULL for none.
func tenantAt(tag *C.uint8_t) kvcache.Tenant {
	if tag == nil {
		return kvcache.Tenant{}
	}
	return *(*kvcache.Tenant)(unsafe.Pointer(tag))
}

//export telpherTenantOf
func telpherTenantOf(text *C.char, bytes C.size_t, out *C.uint8_t) C.telpher_status {
	return serve(func() error {
		given, err := array("bytes of text", (*byte)(unsafe.Pointer(text)), bytes)
		if out == nil {
			return invalidf("tenant is NULL")
		}
		*(*kvcache.Tenant)(unsafe.Pointer(out)) = kvcache.TenantOf(string(given))
		return err
	})
}

func readQuotas(o *C.telpher_options) (named map[kvcache.Tenant]kvcache.Quota, fallback kvcache.Quota, err error) {
	named, defaults := map[kvcache.Tenant]kvcache.Quota{}, 0
	_, err = convert("quotas", o.quotas, o.quota_count, func(i int, q *C.telpher_quota) (struct{}, error) {
		quota := kvcache.Quota{RAMBytes: int64(q.ram_bytes), DiskBytes: int64(q.disk_bytes), TTL: time.Duration(q.ttl_ns), Label: C.GoString(q.label)}
		_, repeated := named[tenantAt(q.tenant)]
		if q.tenant == nil {
			fallback, repeated, defaults = quota, defaults > 0, defaults+1
		} else {
			named[tenantAt(q.tenant)] = quota
		}
		if repeated {
			return struct{}{}, invalidf("quotas[%d] is the second for its tenant", i)
		}
		return struct{}{}, nil
	})
	return named, fallback, err
}

// A report is a job's answer. Its text is made for C when it is first asked for.
type report struct {
	answer any

	mu    sync.Mutex
	text  *C.char
	freed bool
}

func (r *report) free() {
	r.mu.Lock()
	defer r.mu.Unlock()
	C.free(unsafe.Pointer(r.text))
	r.text, r.freed = nil, true
}

func (r *report) inC() (*C.char, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.freed {
		return nil, gone("job")
	} else if r.text == nil {
		text, err := json.Marshal(r.answer)
		if err != nil {
			return nil, err
		}
		r.text = C.CString(string(text))
	}
	return r.text, nil
}

func startReport[T any](work func(context.Context) (T, error)) *job {
	r := new(report)
	j := startTask(0, func(ctx context.Context) (err error) {
		r.answer, err = work(ctx)
		return err
	})
	j.report = r
	return j
}

//export telpherJobReport
func telpherJobReport(handle C.telpher_handle, out **C.char) C.telpher_status {
	return serve(func() error {
		j, err := finished(handle, 0)
		switch {
		case err != nil:
			return err
		case out == nil:
			return invalidf("json is NULL")
		case j.report == nil:
			return invalidf("job %d has no report", handle)
		}
		*out, err = j.report.inC()
		return err
	})
}

//export telpherDescribe
func telpherDescribe(handle C.telpher_handle, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		c, err := find[*cache](handle, "cache")
		if err != nil {
			return nil, err
		}
		return startReport(c.Status), nil
	})
}

// readSelection returns it as a cache and as a namespace takes it, and refuses the fields that are for the other.
func readSelection(s *C.telpher_selection, ofNamespace bool) (of kvcache.Selection, prefix kvcache.Prefix, err error) {
	if err := checkSize("selection", s); err != nil {
		return of, prefix, err
	}
	keys, keysErr := array("keys", (*kvcache.Key)(unsafe.Pointer(s.keys)), s.key_count)
	groups, groupsErr := integers[int]("groups", s.groups, s.group_count)
	identities, identitiesErr := texts("identities", s.identities, s.identity_count)
	prefix = kvcache.Prefix{Keys: slices.Clone(keys), Tenant: tenantAt(s.tenant), Groups: groups, Each: s.each != 0}
	if of = (kvcache.Selection{Model: C.GoString(s.model), Identities: identities, Keys: prefix.Keys}); s.tenant != nil {
		of.Tenant = new(prefix.Tenant)
	}
	if ofNamespace && (of.Model != "" || len(identities) > 0) || !ofNamespace && (len(groups) > 0 || prefix.Each) {
		err = invalidf("a selection has groups and each only with a namespace, and a model and identities only with a cache")
	}
	return of, prefix, cmp.Or(keysErr, groupsErr, identitiesErr, err)
}

//export telpherForget
func telpherForget(handle C.telpher_handle, selection *C.telpher_selection, flags C.int32_t, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		c, handleErr := find[*cache](handle, "cache")
		of, _, err := readSelection(selection, false)
		if err = cmp.Or(handleErr, err); err != nil {
			return nil, err
		} else if flags&^(C.TELPHER_FORGET_ALL|C.TELPHER_FORGET_EXPIRED|C.TELPHER_FORGET_THIS_HOST) != 0 {
			return nil, invalidf("the unknown flags %#x", flags)
		}
		what := kvcache.Erasure{Selection: of, All: flags&C.TELPHER_FORGET_ALL != 0, Expired: flags&C.TELPHER_FORGET_EXPIRED != 0, ThisHost: flags&C.TELPHER_FORGET_THIS_HOST != 0}
		return startReport(func(ctx context.Context) (kvcache.Erased, error) { return c.Forget(ctx, what) }), nil
	})
}

// steer starts a call on a cache, or on a namespace.
func steer(
	handle C.telpher_handle, selection *C.telpher_selection,
	onCache func(context.Context, *cache, kvcache.Selection) (kvcache.Tally, error),
	onNamespace func(context.Context, *namespace, kvcache.Prefix) (kvcache.Tally, error),
) (object, error) {
	n, _ := find[*namespace](handle, "namespace")
	c, handleErr := find[*cache](handle, "cache or namespace")
	of, prefix, err := readSelection(selection, n != nil)
	switch {
	case n == nil && handleErr != nil:
		return nil, handleErr
	case err != nil:
		return nil, err
	case n != nil:
		return startReport(func(ctx context.Context) (kvcache.Tally, error) { return onNamespace(ctx, n, prefix) }), nil
	}
	return startReport(func(ctx context.Context) (kvcache.Tally, error) { return onCache(ctx, c, of) }), nil
}

//export telpherPin
func telpherPin(handle C.telpher_handle, selection *C.telpher_selection, duration C.int64_t, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		return steer(handle, selection, func(ctx context.Context, c *cache, of kvcache.Selection) (kvcache.Tally, error) {
			return c.Pin(ctx, of, time.Duration(duration))
		}, func(ctx context.Context, n *namespace, prefix kvcache.Prefix) (kvcache.Tally, error) {
			return n.Pin(ctx, prefix, time.Duration(duration))
		})
	})
}

//export telpherPrefetch
func telpherPrefetch(handle C.telpher_handle, selection *C.telpher_selection, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		return steer(handle, selection, func(ctx context.Context, c *cache, of kvcache.Selection) (kvcache.Tally, error) {
			return c.Prefetch(ctx, of)
		}, func(ctx context.Context, n *namespace, prefix kvcache.Prefix) (kvcache.Tally, error) {
			return n.Prefetch(ctx, prefix)
		})
	})
}
