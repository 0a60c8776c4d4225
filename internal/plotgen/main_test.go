package main

import (
	"encoding/json"
	"testing"
	"testing/fstest"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestBarsComeFromTheRowsOfAReport(t *testing.T) {
	rows := []bench.Row{{Name: "files store 8b-tp1, again", Value: 9, Baseline: 9, Unit: "GB/s"}}
	for i, workload := range workloads {
		rows = append(rows,
			bench.Row{Name: "files store " + workload, Value: float64(i), Baseline: 10, Unit: "GB/s"},
			bench.Row{Name: "files load " + workload, Value: 2.5, Baseline: 20, Unit: "GB/s"})
	}
	read := func(rows []bench.Row) ([]bars, error) {
		report := testutil.Must(json.Marshal(bench.Report{Rows: rows}))(t)
		return readBars(fstest.MapFS{"report": {Data: report}}, "report", panels[1].series)
	}
	drawn := testutil.Must(read(rows))(t)
	testutil.Equal(t, "the values", [3]rates(drawn[0].Workloads), [3]rates{{0, 2.5}, {1, 2.5}, {2, 2.5}})
	testutil.Equal(t, "the first baseline", drawn[1].Workloads[0], rates{10, 20})
	testutil.WantFailure(t, testutil.ErrOf(read(rows[:len(rows)-1])), `no row "files load cross-layer"`)
}
