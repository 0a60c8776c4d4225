package pool_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/pool"
)

func TestDefaultPoolsOnlyWhatIsAskedFor(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, c := range []struct {
			setting string
			option  []device.Kind
			pooled  [3]bool
		}{
			{"", nil, [3]bool{}},
			{"managed", nil, [3]bool{device.Managed: true}},
			{" Device, pinned,\r", nil, [3]bool{device.Local: true, device.Pinned: true}},
			{"all", nil, [3]bool{true, true, true}},
			{"pinned", []device.Kind{device.Managed}, [3]bool{device.Managed: true, device.Pinned: true}},
		} {
			t.Setenv("TELPHER_POOL", c.setting)
			d := must(pool.NewDefault(dev, pool.DefaultOptions{Pooled: c.option}))(t)
			for _, kind := range kinds(t, dev) {
				block := must(d.Alloc(t.Context(), kind, 1, nil))(t)
				check(t, d.Free(block))
				wantError(t, "twice", d.Free(block), device.ErrClosed)
				if s := d.Pool(kind).Stats(); block.Memory().Kind() != kind || s.ReservedBytes > 0 != c.pooled[kind] {
					t.Errorf("%q and %v: %s memory: %+v", c.setting, c.option, kind, s)
				}
			}
			check(t, errors.Join(d.Close(), d.Close()))
		}
	})
}

func TestDefaultRefusesUnknownWordsAndKinds(t *testing.T) {
	dev := devicetest.Open(t, "host")
	t.Setenv("TELPHER_POOL", "device,pined")
	if _, err := pool.NewDefault(dev, pool.DefaultOptions{}); !errors.Is(err, device.ErrInvalid) || !strings.Contains(err.Error(), `"pined" is none of`) {
		t.Errorf("got %v", err)
	}
	t.Setenv("TELPHER_POOL", "")
	d := must(pool.NewDefault(dev, pool.DefaultOptions{}))(t)
	for what, err := range map[string]error{
		"no device":   errOf(pool.NewDefault(nil, pool.DefaultOptions{})),
		"pooled kind": errOf(pool.NewDefault(dev, pool.DefaultOptions{Pooled: []device.Kind{7}})),
		"bad options": errOf(pool.NewDefault(dev, pool.DefaultOptions{Pooled: kinds(t, dev)[2:], Pool: pool.Options{LimitBytes: -1}})),
		"kind":        errOf(d.Alloc(t.Context(), -1, 1, nil)),
		"no block":    d.Free(pool.Block{}),
	} {
		wantError(t, what, err, device.ErrInvalid)
	}
	must(d.Alloc(t.Context(), device.Pinned, 1, nil))(t)
	wantError(t, "an unpooled leak", d.Close(), pool.ErrLeak)
}
