package kvcache

import (
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Tenant is a [16]byte that tags whoever a chunk belongs to. Tenants never share a chunk, so lookups, stores
// and loads all have to name theirs. The zero Tenant is none. Its String method returns the tag in hexadecimal.
type Tenant = proto.Tenant

// TenantOf returns the tag for a name or a cache salt. It is a hash, so it does not show that text. The empty one has no tenant.
func TenantOf(nameOrSalt string) Tenant { return proto.TenantOf(nameOrSalt) }

// A Quota limits one tenant on one host. At its quota, a tenant's new chunks replace its own. Its fields are:
//
//	// RAMBytes and DiskBytes cap its chunks in RAM and in Dirs. 0 is no cap.
//	RAMBytes, DiskBytes int64
//	// TTL replaces Options.TTL for it.
//	TTL time.Duration
//	// Label stands for it in metrics and in a Status: up to 31 letters, digits and _.@-
//	Label string
type Quota = proto.Quota

// ownedBy makes some shelves a tenant's.
func ownedBy(tenant Tenant, shelves []proto.Shelf) []proto.Shelf {
	for i := range shelves {
		shelves[i].Tenant = tenant
	}
	return shelves
}
