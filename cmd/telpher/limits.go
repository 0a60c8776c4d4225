package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/kvcache"
)

// limits are launch.Limits, once read.
type limits struct {
	ttl      time.Duration
	named    map[kvcache.Tenant]kvcache.Quota
	fallback kvcache.Quota
}

// stricterLimits returns those that keep what two engines have each asked for.
func stricterLimits(newer, older launch.Limits) launch.Limits {
	a, errA := readLimits(newer)
	b, errB := readLimits(older)
	if errA != nil || errB != nil {
		return newer // The new server names the mistake.
	}
	both := a.and(b)
	// Another spelling would have the running server replaced for nothing.
	if both == b.and(limits{}) {
		return older
	}
	return both
}

func readLimits(given launch.Limits) (l limits, err error) {
	if l.ttl, err = readDuration(cmp.Or(given.TTL, "0")); err == nil {
		l.named, l.fallback, err = readQuotas(splitQuotas(given.Quotas))
	}
	return l, err
}

// splitQuotas leaves blank items out, since the parser's refusal of one would quote the whole variable, with its tenants' salts.
func splitQuotas(text string) []string {
	return slices.DeleteFunc(kong.SplitEscaped(text, ';'), func(item string) bool { return strings.TrimSpace(item) == "" })
}

func (l limits) of(tenant kvcache.Tenant) kvcache.Quota {
	if q, has := l.named[tenant]; has {
		return q
	}
	return l.fallback
}

// and spells the lesser of each limit, always in the same way.
func (l limits) and(other limits) (both launch.Limits) {
	ttl := lesser(l.ttl, other.ttl)
	if ttl != 0 {
		both.TTL = ttl.String()
	}
	var quotas []string
	add := func(a, b kvcache.Quota, fields ...string) {
		if bytes := lesser(a.RAMBytes, b.RAMBytes); bytes != 0 {
			fields = append(fields, fmt.Sprintf("ram=%dB", bytes))
		}
		if bytes := lesser(a.DiskBytes, b.DiskBytes); bytes != 0 {
			fields = append(fields, fmt.Sprintf("disk=%dB", bytes))
		}
		if own := lesser(cmp.Or(a.TTL, l.ttl), cmp.Or(b.TTL, other.ttl)); own != ttl {
			fields = append(fields, "ttl="+own.String())
		}
		if label := cmp.Or(a.Label, b.Label); label != "" {
			fields = append(fields, "label="+label)
		}
		if len(fields) > 0 {
			quotas = append(quotas, strings.Join(fields, ","))
		}
	}
	add(l.fallback, other.fallback)
	tenants := map[kvcache.Tenant]kvcache.Quota{}
	maps.Copy(tenants, l.named)
	maps.Copy(tenants, other.named)
	for tenant := range tenants {
		add(l.of(tenant), other.of(tenant), "tenant="+tagPrefix+tenant.String())
	}
	slices.Sort(quotas)
	both.Quotas = kong.JoinEscaped(quotas, ';')
	return both
}

// lesser takes 0 for no limit.
func lesser[T ~int64](a, b T) T { return cmp.Or(min(a, b), a, b) }
