package transfer

import (
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestASessionForgetsKeysButNotTheRegionsItHasMapped(t *testing.T) {
	defer func(most int) { maxKnownRegions = most }(maxKnownRegions)
	maxKnownRegions = 4
	for path, most := range map[Path]int{TCP: 4, InProcess: 20} {
		ctx, agent := t.Context(), testutil.Must(NewAgent(Options{}))(t)
		endpoint := testutil.Must(agent.Connect(ctx, agent.Address(), EndpointOptions{Path: path}))(t)
		source := testutil.Must(agent.RegisterBytes([]byte{1}, LocalOnly))(t)
		var regions []*Region
		var lists []*List
		for i := range 20 {
			regions = append(regions, testutil.Must(agent.RegisterBytes([]byte{0}, WriteOnly))(t))
			lists = append(lists, testutil.Must(endpoint.Prepare(ctx, []Span{source.Span(0, 1)}, []Span{regions[i].Span(0, 1)}))(t))
		}
		s := endpoint.session.Load()
		s.mu.Lock()
		known := len(s.regions)
		s.mu.Unlock()
		if known != most {
			t.Errorf("over %s the session knows %d regions, want %d", path, known, most)
		}
		for i, list := range lists {
			if err := list.Put(ctx, Selection{}, PostOptions{}).Wait(ctx); err != nil || regions[i].Bytes()[0] != 1 {
				t.Errorf("over %s list %d put %v, with %v", path, i, regions[i].Bytes(), err)
			}
		}
		testutil.Check(t, agent.Close(ctx))
	}
}
