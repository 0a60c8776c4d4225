package proto

import (
	"crypto/sha256"
	"encoding/hex"
	"time"
)

// Limits on tenants' settings.
const (
	// MaxQuotas bounds the tenants that are named, and so the labels of metrics.
	MaxQuotas = 256
	// MaxTTL bounds a time to live.
	MaxTTL = 10 * 365 * 24 * time.Hour
)

// A Tenant is the tag of whoever a chunk belongs to. The zero Tenant is none.
type Tenant [16]byte

// TenantOf returns the tag for a name or a cache salt. It is a hash, so it does not show that text. The empty one has no tenant.
func TenantOf(text string) Tenant {
	if text == "" {
		return Tenant{}
	}
	sum := sha256.Sum256([]byte("telpher tenant 1" + text))
	return Tenant(sum[:])
}

func (t Tenant) String() string {
	if t == (Tenant{}) {
		return "none"
	}
	return hex.EncodeToString(t[:])
}

// ParseTenant is the inverse of String. Its error does not quote the text, which may be a salt.
func ParseTenant(tag string) (t Tenant, err error) {
	b, err := hex.DecodeString(tag)
	if tag == t.String() {
		return t, nil
	} else if err != nil || len(b) != len(t) {
		return t, Invalidf("a tenant's tag is %d hexadecimal digits, or none", 2*len(t))
	}
	return Tenant(b), nil
}

// MarshalText lets a tag be a key in JSON.
func (t Tenant) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText is ParseTenant.
func (t *Tenant) UnmarshalText(tag []byte) (err error) {
	*t, err = ParseTenant(string(tag))
	return err
}

// A Quota limits one tenant on one host. A field that is 0 sets no limit.
type Quota struct {
	RAMBytes, DiskBytes int64
	// TTL replaces the cache's own for this tenant.
	TTL time.Duration
	// Label stands for the tenant in metrics, where its tag does otherwise.
	Label string
}

// CheckTTL refuses an impossible time to live. 0 is none.
func CheckTTL(ttl time.Duration) error {
	if ttl != 0 && (ttl < time.Second || ttl > MaxTTL) {
		return Invalidf("a time to live of %v: want a second to ten years", ttl)
	}
	return nil
}
