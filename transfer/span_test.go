package transfer

import (
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func TestNeighboursMergeOnlyWhereBothSidesRunOn(t *testing.T) {
	a, b := Key{region: memory.Description{ID: 1, Size: 1 << 30}}, Key{region: memory.Description{ID: 2, Size: 1 << 30}}
	piece := func(local, remote, size int64) transport.Piece {
		return transport.Piece{LocalOffset: local, RemoteOffset: remote, Size: size}
	}
	pages := []Span{a.Span(0, 10).Strided(8, 10)}
	for name, c := range map[string]struct {
		local, remote []Span
		chosen        Selection
		want          []transport.Piece
	}{
		"both run on":        {local: []Span{a.Span(0, 4), a.Span(4, 6)}, remote: []Span{b.Span(20, 7), b.Span(27, 3)}, want: []transport.Piece{piece(0, 20, 10)}},
		"an empty one":       {local: []Span{a.Span(0, 4), a.Span(99, 0), a.Span(4, 6)}, remote: []Span{b.Span(5, 10)}, want: []transport.Piece{piece(0, 5, 10)}},
		"a dense stride":     {local: []Span{a.Span(8, 16).Strided(100_000, 16)}, remote: []Span{b.Span(0, 1_600_000)}, want: []transport.Piece{piece(8, 0, 1_600_000)}},
		"a gap on one side":  {local: []Span{a.Span(0, 8)}, remote: []Span{b.Span(0, 4).Strided(2, 5)}, want: []transport.Piece{piece(0, 0, 4), piece(4, 5, 4)}},
		"backwards":          {local: []Span{a.Span(4, 4), a.Span(0, 4)}, remote: []Span{b.Span(4, 4), b.Span(0, 4)}, want: []transport.Piece{piece(4, 4, 4), piece(0, 0, 4)}},
		"nothing but empty":  {local: []Span{a.Span(3, 0)}},
		"runs of indices":    {pages, pages, Selection{Local: []int{2, 3, 4, 5}, Remote: []int{0, 1, 6, 7}}, []transport.Piece{piece(20, 0, 20), piece(40, 60, 20)}},
		"one index repeated": {pages, pages, Selection{Local: []int{2, 2}, Remote: []int{0, 1}}, []transport.Piece{piece(20, 0, 10), piece(20, 10, 10)}},
		"another region": {
			local: []Span{a.Span(0, 4), b.Span(4, 4), a.Span(8, 4)}, remote: []Span{b.Span(0, 12)},
			want: []transport.Piece{piece(0, 0, 4), {Local: 1, LocalOffset: 4, RemoteOffset: 4, Size: 4}, piece(8, 8, 4)},
		},
	} {
		local, localErr := expand("local", c.local)
		remote, remoteErr := expand("remote", c.remote)
		if localErr != nil || remoteErr != nil {
			t.Fatal(name, localErr, remoteErr)
		}
		if got, err := testutil.Must(choose(local, remote, c.chosen, nil))(t).pair(); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, %v, want %v", name, got, err, c.want)
		}
	}
}
