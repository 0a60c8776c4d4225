package main

import (
	"io"
	"os"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/kvcache"
)

// No error here quotes what names a tenant, since that may be a cache salt.

const (
	tagPrefix = "tag:"
	// maxSaltBytes bounds one on standard input.
	maxSaltBytes = 64 << 10
)

// readTenant takes a name, a salt, or a tag as status shows it.
func readTenant(text string) (kvcache.Tenant, error) {
	if tag, is := strings.CutPrefix(text, tagPrefix); is {
		return proto.ParseTenant(tag)
	} else if text == "" || text != strings.TrimSpace(text) {
		return kvcache.Tenant{}, usagef("a tenant's name is empty, or has white space around it: if that is meant, give its tag")
	}
	return kvcache.TenantOf(text), nil
}

// readSecretTenant also takes - for standard input, since other users can read a command line.
func readSecretTenant(text string) (kvcache.Tenant, error) {
	if text == "-" {
		b, err := io.ReadAll(io.LimitReader(asUTF8(os.Stdin), maxSaltBytes+1))
		if err != nil {
			return kvcache.Tenant{}, err
		}
		if text = strings.TrimRight(string(b), "\r\n"); len(b) > maxSaltBytes || strings.ContainsAny(text, "\r\n") {
			return kvcache.Tenant{}, usagef("--tenant -: want one line on standard input, of %v at most", byteSize(maxSaltBytes))
		}
	}
	return readTenant(text)
}

// readQuotas reads the values of --quota.
func readQuotas(values []string) (named map[kvcache.Tenant]kvcache.Quota, fallback kvcache.Quota, err error) {
	named, defaults := map[kvcache.Tenant]kvcache.Quota{}, 0
	for i, value := range values {
		tenant, quota, err := readQuota(value)
		if err != nil {
			return nil, fallback, usagef("--quota number %d: %w", i+1, err)
		}
		repeated := defaults > 0
		if tenant == nil {
			fallback, defaults = quota, defaults+1
		} else {
			_, repeated = named[*tenant]
			named[*tenant] = quota
		}
		if repeated {
			return nil, fallback, usagef("--quota number %d is the second for the same tenants: join the two with a comma", i+1)
		}
	}
	return named, fallback, nil
}

// readQuota returns a nil tenant for the default.
func readQuota(value string) (tenant *kvcache.Tenant, q kvcache.Quota, err error) {
	seen := map[string]bool{}
	for field := range strings.SplitSeq(value, ",") {
		name, text, _ := strings.Cut(field, "=")
		name, text = strings.TrimSpace(name), strings.TrimSpace(text)
		switch name {
		case "tenant":
			tenant = new(kvcache.Tenant)
			*tenant, err = readTenant(text)
		case "ram":
			q.RAMBytes, err = readQuotaSize(name, text)
		case "disk":
			q.DiskBytes, err = readQuotaSize(name, text)
		case "ttl":
			if q.TTL, err = readDuration(text); err != nil || q.TTL == 0 {
				err = usagef("ttl=%q is not a time such as 90m, 24h or 7d", text)
			}
		case "label":
			q.Label = text
		default:
			err = usagef("want tenant=, ram=, disk=, ttl= and label=, with commas between them; give a tenant that has a comma or a semicolon by its tag")
		}
		if err == nil && seen[name] {
			err = usagef("it has %s= twice", name)
		}
		if seen[name] = true; err != nil {
			return nil, q, err
		}
	}
	return tenant, q, nil
}

func readQuotaSize(name, text string) (int64, error) {
	var size byteSize
	if err := size.UnmarshalText([]byte(text)); err != nil {
		return 0, err
	} else if size == 0 || size < minBareBytes && bareNumber.MatchString(text) {
		return 0, usagef("%s=%s is 0 or has no unit: write a size such as 8GiB, or leave it out for no limit", name, text)
	}
	return int64(size), nil
}
