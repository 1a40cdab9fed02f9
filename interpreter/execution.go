package interpreter

import "encoding/json"

// An Execution is the outcome of one cell. The guest supplies all of it, so none of it is to be trusted.
type Execution struct {
	// Count numbers the cell in its context, from 1. It is 0 if the cell did not start.
	Count int
	// Stdout and Stderr are UTF-8. Of a stream that is longer than 1 MiB they hold the
	// start and the end, half and half.
	Stdout, Stderr string
	// StdoutDropped and StderrDropped count the bytes left out of the middle.
	StdoutDropped, StderrDropped int64
	// Results are in the order shown. ResultsDropped counts those past 256, or past 32 MiB.
	Results        []Result
	ResultsDropped int
	// Error is what the cell raised, if anything.
	Error *Error
}

// An Output is a piece of what a cell printed. It is UTF-8, and need not be a whole line.
type Output struct {
	Stderr bool
	Text   string
}

// A Result is one value, in each of the forms that it has.
type Result struct {
	// IsMain marks the value of the cell's last expression, as opposed to a value that the cell displayed.
	IsMain   bool            `json:"isMain,omitzero"`
	Text     string          `json:"text,omitzero"`
	HTML     string          `json:"html,omitzero"`
	Markdown string          `json:"markdown,omitzero"`
	SVG      string          `json:"svg,omitzero"`
	LaTeX    string          `json:"latex,omitzero"`
	PNG      []byte          `json:"png,omitzero"`
	JPEG     []byte          `json:"jpeg,omitzero"`
	PDF      []byte          `json:"pdf,omitzero"`
	JSON     json.RawMessage `json:"json,omitzero"`
	Table    *Table          `json:"table,omitzero"`
	// Chart has the data of a matplotlib figure, as E2B's clients take it.
	Chart json.RawMessage `json:"chart,omitzero"`
}

// A Table is the start of a data frame. An index that says something comes as the first columns.
type Table struct {
	Columns []string `json:"columns"`
	// Rows each have a value for every column: nil, a bool, a string or a [json.Number].
	Rows [][]any `json:"rows"`
	// TotalRows counts the rows of the whole frame.
	TotalRows int `json:"totalRows"`
}

// Error returns the exception's name and value.
type Error struct {
	Name      string `json:"name"`
	Value     string `json:"value"`
	Traceback string `json:"traceback"`
}

func (e *Error) Error() string { return e.Name + ": " + e.Value }
