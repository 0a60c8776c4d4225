package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"math"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/kvcache"
)

type namespace struct {
	*kvcache.Namespace
	cache  *cache
	groups []kvcache.Group
}

func (*namespace) kind() string { return "namespace" }
func (*namespace) free()        {}

//export telpherNamespace
func telpherNamespace(handle C.telpher_handle, identity *C.telpher_identity, out *C.telpher_handle, digest *C.char) C.telpher_status {
	return create(out, func() (object, error) {
		c, handleErr := find[*cache](handle, "cache")
		id, identityErr := readIdentity(identity)
		if err := cmp.Or(handleErr, identityErr); err != nil {
			return nil, err
		}
		n, err := c.Namespace(id)
		if err == nil && digest != nil {
			copy(unsafe.Slice((*byte)(unsafe.Pointer(digest)), C.TELPHER_DIGEST_BYTES), n.String()+"\x00")
		}
		return &namespace{n, c, id.Groups}, err
	})
}

func readIdentity(id *C.telpher_identity) (kvcache.Identity, error) {
	err := checkSize("identity", id)
	if err != nil {
		return kvcache.Identity{}, err
	}
	groups, groupsErr := convert("groups", id.groups, id.group_count, func(_ int, g *C.telpher_group) (kvcache.Group, error) {
		pageBytes, pagesErr := integers[int64]("page_bytes", g.page_bytes, g.tensor_count)
		layers, layersErr := integers[int]("layers", g.layers, g.layer_count)
		return kvcache.Group{
			PageBytes: pageBytes, ChunkBlocks: int(g.chunk_blocks), Replicated: g.replicated != 0,
			Layers: layers, Heads: int(g.heads), RowBytes: int64(g.row_bytes), ChunkRows: int(g.chunk_rows),
		}, cmp.Or(pagesErr, layersErr)
	})
	stages, stagesErr := integers[int]("stages", id.stages, id.stage_count)
	hosts, hostsErr := integers[int]("hosts", id.hosts, id.host_count)
	extra, extraErr := readExtra(id)
	return kvcache.Identity{
		Model: C.GoString(id.model), Label: C.GoString(id.label), Weights: C.GoString(id.weights), DataType: C.GoString(id.data_type),
		Ranks: int(id.ranks), Stages: stages, Hosts: hosts, Host: int(id.host), Groups: groups, Extra: extra,
	}, cmp.Or(groupsErr, stagesErr, hostsErr, extraErr)
}

func readExtra(id *C.telpher_identity) (map[string]string, error) {
	pairs, err := texts("extra", id.extra, 2*min(id.extra_count, maxElements))
	extra := map[string]string{}
	for ; len(pairs) > 0; pairs = pairs[2:] {
		if _, repeated := extra[pairs[0]]; repeated {
			return nil, invalidf("extra has the name %q twice", pairs[0])
		}
		extra[pairs[0]] = pairs[1]
	}
	return extra, err
}

type hold struct{ kvcache.Match }

func (*hold) kind() string { return "hold" }
func (*hold) free()        {}

//export telpherLookup
func telpherLookup(handle C.telpher_handle, query *C.telpher_query, out *C.telpher_match, tiers *C.uint8_t) C.telpher_status {
	return serve(func() error {
		n, handleErr := find[*namespace](handle, "namespace")
		outErr := checkSize("match", out)
		queryErr := checkSize("query", query)
		if err := cmp.Or(handleErr, outErr, queryErr); err != nil {
			return err
		}
		m, err := n.lookup(query)
		if err != nil {
			return err
		}
		if tiers != nil {
			all := unsafe.Slice((*kvcache.Tier)(tiers), query.key_count)
			clear(all[copy(all, m.Tiers):])
		}
		rate := func(tier kvcache.Tier) C.double { return C.double(m.Rate(tier)) }
		found := C.telpher_match{
			prefix: C.size_t(m.Prefix), ram_rate: rate(kvcache.RAM), disk_rate: rate(kvcache.Disk),
			peer_rate: rate(kvcache.Peer), shared_rate: rate(kvcache.Shared), s3_rate: rate(kvcache.S3), miss: C.int64_t(m.Miss),
		}
		if query.hold_ns != 0 {
			found.hold = register(&hold{m})
		}
		fill(out, found)
		return nil
	})
}

func (n *namespace) lookup(q *C.telpher_query) (kvcache.Match, error) {
	keys, keysErr := array("keys", (*kvcache.Key)(unsafe.Pointer(q.keys)), q.key_count)
	groups, groupsErr := integers[int]("groups", q.groups, q.group_count)
	if err := cmp.Or(keysErr, groupsErr); err != nil {
		return kvcache.Match{}, err
	}
	// The keys are copied so that a bad pointer faults here, and not under the cache's lock.
	return n.Lookup(context.Background(), append([]kvcache.Key(nil), keys...), kvcache.LookupOptions{
		Each: q.each != 0, Groups: groups, Hold: time.Duration(q.hold_ns), UntilLoaded: q.until_loaded != 0, Peek: q.peek != 0, Local: q.local != 0,
		Tenant: tenantAt(q.tenant), Priority: kvcache.Priority(min(uint64(q.priority), math.MaxUint8)), PriorityFor: time.Duration(q.priority_ns),
	})
}

//export telpherRelease
func telpherRelease(handle C.telpher_handle) C.telpher_status {
	return serve(func() error {
		h, err := take[*hold](handle, "hold")
		if err == nil {
			h.Release()
		}
		return err
	})
}
