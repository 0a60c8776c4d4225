package main

import (
	"encoding/json"
	"io"
	"text/tabwriter"
)

// output is where a command's report goes. Progress and logs go to standard error.
type output struct {
	json   bool
	stdout io.Writer
}

// report prints document as JSON, or has text describe it. Tabs in the text line up as columns.
func (o *output) report(document any, text func(io.Writer)) error {
	if o.json {
		encoder := json.NewEncoder(o.stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(document)
	}
	columns := tabwriter.NewWriter(o.stdout, 0, 0, 2, ' ', 0)
	text(columns)
	return columns.Flush()
}
