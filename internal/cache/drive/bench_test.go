package drive

import (
	"crypto/aes"
	"crypto/cipher"
	"slices"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

// BenchmarkRead is one thread's rate from cached files into memory that no CPU's cache holds, beside the cipher's alone.
func BenchmarkRead(b *testing.B) {
	const partBytes, parts = 16 << 20, 16
	into := aligned(parts * partBytes)
	copy(into, testutil.RandomBytes(1, len(into)))
	buffers := slices.Collect(slices.Chunk(into, partBytes))
	for _, keys := range []*seal.Keys{nil, keytest.Keys(b, "a")} {
		d, part := New(b.TempDir(), Options{Keys: keys}), somePart
		testutil.Check(b, d.Prepare(b.Context(), func() {}))
		for i := range parts {
			part.Key[0] = byte(i)
			testutil.Check(b, d.Write(b.Context(), format.Header{Part: part, Form: proto.Form{Bytes: partBytes}, PlainBytes: partBytes}, memory(buffers[i:i+1])))
		}
		b.Run(map[bool]string{false: "plain", true: "encrypted"}[keys != nil], func(b *testing.B) {
			defer reportCoreRate(b, partBytes)()
			b.ReportAllocs()
			for i := 0; b.Loop(); i = (i + 1) % parts {
				part.Key[0] = byte(i)
				testutil.Must(d.Read(b.Context(), part, partBytes, memory(buffers[i:i+1])))(b)
			}
		})
		testutil.Check(b, d.Close())
	}
	b.Run("AES-GCM alone", func(b *testing.B) {
		gcm, nonce := testutil.Must(cipher.NewGCM(testutil.Must(aes.NewCipher(make([]byte, 32)))(b)))(b), make([]byte, 12)
		sealed := gcm.Seal(nil, nonce, into[:64<<10], nil)
		defer reportCoreRate(b, 64<<10)()
		for b.Loop() {
			testutil.Must(gcm.Open(into[:0], nonce, sealed, nil))(b)
		}
	})
}

// reportCoreRate goes by the process's CPU time, which other work on the machine changes little.
func reportCoreRate(b *testing.B, bytes int) (end func()) {
	spent := func() int64 {
		var usage syscall.Rusage
		testutil.Check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return usage.Utime.Nano() + usage.Stime.Nano()
	}
	before := spent()
	return func() { b.ReportMetric(float64(b.N*bytes)/float64(spent()-before), "GB/core-s") }
}
