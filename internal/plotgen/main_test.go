package main

import (
	"encoding/json"
	"slices"
	"strings"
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

func TestThePlotGrowsWithAReportsRows(t *testing.T) {
	plotOf := func(names []string) string {
		var rows []bench.Row
		for _, name := range names {
			for _, kind := range []string{"arena store ", "arena load ", "files store ", "files load "} {
				rows = append(rows,
					bench.Row{Name: kind + name, Value: float64(len(name)) * 5, Baseline: 50, Unit: "GB/s"},
					bench.Row{Name: kind + name + ", beside batch copy", Baseline: 40, Unit: "GB/s"})
			}
		}
		report := &fstest.MapFile{Data: testutil.Must(json.Marshal(bench.Report{Rows: rows}))(t)}
		return string(testutil.Must(draw(fstest.MapFS{"offload.json": report, "llm-d.json": report}))(t))
	}
	plain := plotOf(workloads)
	testutil.WantWords(t, plain, `viewBox="0 0 860 `, `width="165.0"`)
	testutil.Equal(t, "optional labels", strings.Count(plain, "KV-like")+strings.Count(plain, "vllm"), 0)

	names := append(slices.Clone(workloads), optionalWorkload)
	for _, name := range names {
		names = append(names, name+", KV-like")
	}
	// The longest bar is that of "cross-layer, KV-like".
	testutil.WantWords(t, plotOf(names), `viewBox="0 0 1080 `, ">vllm<", "KV-like data", `dx="170.0" y="99">100.0<`)
}
