package etcd

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/telpher-io/telpher/transfer"
)

const maxEntries = 16384

// A roster is the known registrations. Each Join has a key of its own, prefix/name/instance,
// so agents never write to the same key, and every reader settles a shared name alike.
type roster struct {
	prefix  string
	log     *slog.Logger
	entries map[string]entry
	// ignored counts the keys left out since the last report, and example is one of them.
	ignored int
	example string
}

type entry struct {
	Member
	// created is the revision that made the key, or 0 if the latest listing lacked it.
	created int64
}

func (r *roster) put(kv *mvccpb.KeyValue) {
	key := string(kv.Key)
	delete(r.entries, key)
	name, instance, _ := strings.Cut(strings.TrimPrefix(key, r.prefix), "/")
	address, err := transfer.ParseAddress(string(kv.Value))
	if err != nil || !validName(name) || !validName(instance) || len(r.entries) >= maxEntries {
		r.ignored, r.example = r.ignored+1, key[:min(len(key), 300)]
		return
	}
	r.entries[key] = entry{Member{name, address}, kv.CreateRevision}
}

// reportIgnored logs no value, since one that is nearly an address may hold a secret.
func (r *roster) reportIgnored() {
	if r.ignored > 0 {
		r.log.Warn("ignoring keys in etcd that hold no agent's address, or are beyond the limit",
			"keys", r.ignored, "example", r.example, "limit", maxEntries)
	}
	r.ignored = 0
}

// doubt marks every entry as unconfirmed, until put sees it again.
func (r *roster) doubt() {
	for key, e := range r.entries {
		r.entries[key] = entry{Member: e.Member}
	}
}

func (r *roster) dropUnconfirmed() {
	maps.DeleteFunc(r.entries, func(_ string, e entry) bool { return e.created == 0 })
}

// members returns the newest entry under each name but self, and the key of the newest under every name.
func (r *roster) members(self string) (members []Member, newest map[string]string) {
	newest = make(map[string]string, len(r.entries))
	for key, e := range r.entries {
		rival, taken := newest[e.Name]
		if !taken || cmp.Or(cmp.Compare(e.created, r.entries[rival].created), cmp.Compare(key, rival)) > 0 {
			newest[e.Name] = key
		}
	}
	for _, name := range slices.Sorted(maps.Keys(newest)) {
		if name != self {
			members = append(members, r.entries[newest[name]].Member)
		}
	}
	return members, newest
}
