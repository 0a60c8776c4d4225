package kvcache

import (
	"errors"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// locateKeys is how many one lookup takes, which leaves room for 256 shelves.
const locateKeys = proto.MaxLookupKeys / 256

// firstTasks says where to move each item. A load asks only if it knows of other splits.
func (r *run) firstTasks() []task {
	n := r.worker.namespace
	if !n.identity.described() {
		return r.ownTasks(false)
	}
	// A store waits for this too, so that whoever looks for its chunks afterwards knows of its split.
	if k, err := n.known(r.ctx, r.link); err != nil || r.store || len(n.sources(k, r.worker.host)) == 0 {
		return r.ownTasks(!r.store)
	}
	tasks, items := make([]task, 0, len(r.items)), make([]int, len(r.items))
	for i := range items {
		items[i] = i
	}
	for i, found := range r.locate(items) {
		if found == nil {
			// Its own part may be there, though another rank's is not. Or a tier was slow, and will answer the second time.
			tasks = append(tasks, r.ownTask(i, true))
		}
		for j := range found {
			tasks = append(tasks, task{slice: &found[j], item: i, provisional: true})
		}
	}
	return tasks
}

// ownTasks moves each item as the worker's own split keeps it.
func (r *run) ownTasks(provisional bool) []task {
	tasks := make([]task, len(r.items))
	for i := range tasks {
		tasks[i] = r.ownTask(i, provisional)
	}
	return tasks
}

func (r *run) ownTask(item int, provisional bool) task {
	return task{slice: &r.worker.groups[r.items[item].group].own[0], item: item, provisional: provisional}
}

// secondTasks starts afresh on the items that were not where they were sought, if another split has them.
func (r *run) secondTasks() (tasks []task) {
	n := r.worker.namespace
	if k, err := n.learn(r.ctx, r.link); err != nil || len(n.sources(k, r.worker.host)) == 0 {
		return nil
	}
	var items []int
	for _, t := range r.tasks {
		if t.provisional && errors.Is(r.results[t.item].Err, ErrNotFound) {
			items = append(items, t.item)
		}
	}
	items = slices.Compact(items)
	for i, found := range r.locate(items) {
		for j := range found {
			r.results[items[i]], tasks = Result{}, append(tasks, task{slice: &found[j], item: items[i]})
		}
	}
	return tasks
}

// locate returns the slices that each of some items is made of, or nil if no split has it.
func (r *run) locate(items []int) [][]slice {
	found, byGroup := make([][]slice, len(items)), map[int][]int{}
	for i, item := range items {
		group := r.items[item].group
		byGroup[group] = append(byGroup[group], i)
	}
	// Groups have keys of their own, and each lookup may wait for other hosts.
	var lookups sync.WaitGroup
	for group, all := range byGroup {
		lookups.Go(func() {
			for some := range slices.Chunk(all, locateKeys) {
				keys := make([]Key, len(some))
				for k, i := range some {
					keys[k] = r.items[items[i]].key
				}
				for k, parts := range r.locateKeys(group, keys) {
					found[some[k]] = parts
				}
				r.patience.Reset(r.port.cache.timeout)
			}
		})
	}
	lookups.Wait()
	return found
}

func (r *run) locateKeys(group int, keys []Key) [][]slice {
	w := r.worker
	g := &w.groups[group]
	f, err := w.namespace.find(r.ctx, r.link, search{
		Query: proto.Query{Shelves: ownedBy(r.options.Tenant, []proto.Shelf{g.own[0].shelf}), Keys: keys, Label: w.namespace.label, Each: true, Peek: true},
		host:  w.host, shelvesOf: func(s source) []proto.Shelf { return ownedBy(r.options.Tenant, appendShelves(nil, g.needs(s[group]))) },
	})
	if err != nil {
		return nil // The leases will say what is wrong.
	}
	found, byChoice := make([][]slice, len(keys)), make([][]slice, 1+len(f.sources))
	byChoice[0] = g.own
	for k, tier := range f.Tiers {
		choice := 0
		if len(f.sources) > 0 {
			choice = int(f.Choices[k])
		}
		if tier == NoTier {
			continue
		} else if byChoice[choice] == nil {
			byChoice[choice] = w.slicesOf(group, f.sources[choice-1][group])
		}
		found[k] = byChoice[choice]
	}
	return found
}
