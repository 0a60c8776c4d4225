package pool_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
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
			d := testutil.Must(pool.NewDefault(dev, pool.DefaultOptions{Pooled: c.option}))(t)
			for _, kind := range kinds(t, dev) {
				block := testutil.Must(d.Alloc(t.Context(), kind, 1, nil))(t)
				testutil.Check(t, d.Free(block))
				testutil.WantErrorOf(t, "twice", d.Free(block), device.ErrClosed)
				if s := d.Pool(kind).Stats(); block.Memory().Kind() != kind || s.ReservedBytes > 0 != c.pooled[kind] {
					t.Errorf("%q and %v: %s memory: %+v", c.setting, c.option, kind, s)
				}
			}
			testutil.Check(t, errors.Join(d.Close(), d.Close()))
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
	d := testutil.Must(pool.NewDefault(dev, pool.DefaultOptions{}))(t)
	for what, err := range map[string]error{
		"no device":   testutil.ErrOf(pool.NewDefault(nil, pool.DefaultOptions{})),
		"pooled kind": testutil.ErrOf(pool.NewDefault(dev, pool.DefaultOptions{Pooled: []device.Kind{7}})),
		"bad options": testutil.ErrOf(pool.NewDefault(dev, pool.DefaultOptions{Pooled: kinds(t, dev)[2:], Pool: pool.Options{LimitBytes: -1}})),
		"kind":        testutil.ErrOf(d.Alloc(t.Context(), -1, 1, nil)),
		"no block":    d.Free(pool.Block{}),
	} {
		testutil.WantErrorOf(t, what, err, device.ErrInvalid)
	}
	testutil.Must(d.Alloc(t.Context(), device.Pinned, 1, nil))(t)
	testutil.WantErrorOf(t, "an unpooled leak", d.Close(), pool.ErrLeak)
}
