package interpreter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
)

const (
	maxOutput      = 1 << 20
	maxResults     = 256
	maxResultBytes = 32 << 20
	// maxTable is far below maxMessage, since each small value grows when it is decoded.
	maxTable = 1 << 20
)

// A cell collects the [Execution] of one piece of code, and bounds how much of its output is kept.
type cell struct {
	code string
	opts RunOptions
	// isMuted reports whether the callbacks in opts are to be skipped, because the kernel is overdue.
	isMuted func() bool

	execution      Execution
	stdout, stderr transcript
	// results and resultBytes count those that are kept, besides the main one.
	results, resultBytes int
	hasMain              bool
}

// print records a piece of the cell's output, and passes it to the caller's callback.
func (c *cell) print(isStderr bool, data []byte) {
	text := strings.ToValidUTF8(string(data), "\uFFFD")
	if isStderr {
		c.stderr.add(text)
	} else {
		c.stdout.add(text)
	}
	if c.opts.OnOutput != nil && !c.isMuted() {
		c.opts.OnOutput(Output{Stderr: isStderr, Text: text})
	}
}

// record handles one of the kernel's messages about the cell.
func (c *cell) record(kind string, body []byte) error {
	switch kind {
	case "count":
		return json.Unmarshal(body, &c.execution.Count)
	case "result":
		return c.addResult(body)
	case "error":
		return json.Unmarshal(body, &c.execution.Error)
	}
	return errors.New("there is no such message")
}

// addResult records a value that the cell displayed or returned, and passes it to the caller's callback.
func (c *cell) addResult(body []byte) error {
	var sent struct {
		Result
		Table json.RawMessage `json:"table"`
	}
	if err := json.Unmarshal(body, &sent); err != nil {
		return err
	}
	result := sent.Result
	if sent.Table != nil {
		table, err := decodeTable(sent.Table)
		if err != nil {
			return err
		}
		result.Table = table
	}
	if result.IsMain && c.hasMain {
		return errors.New("a cell has only one value")
	}
	c.hasMain = c.hasMain || result.IsMain

	cost := len(body) + 16*len(sent.Table) // a table grows when it is decoded
	switch {
	case result.IsMain:
		c.execution.Results = append(c.execution.Results, result)
	case c.results < maxResults && c.resultBytes+cost <= maxResultBytes:
		c.execution.Results = append(c.execution.Results, result)
		c.results++
		c.resultBytes += cost
	default:
		c.execution.ResultsDropped++
	}
	if c.opts.OnResult != nil && !c.isMuted() {
		c.opts.OnResult(result)
	}
	return nil
}

// decodeTable parses a table, and checks that it is a rectangle of plain values.
func decodeTable(text []byte) (*Table, error) {
	if len(text) > maxTable {
		return nil, fmt.Errorf("a table is longer than %d bytes", maxTable)
	}
	var table Table
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&table); err != nil {
		return nil, err
	}
	for _, row := range table.Rows {
		if len(row) != len(table.Columns) || slices.ContainsFunc(row, isNested) {
			return nil, errors.New("a row lacks a plain value for each column")
		}
	}
	return &table, nil
}

func isNested(value any) bool {
	switch value.(type) {
	case []any, map[string]any:
		return true
	}
	return false
}

// finish returns all that the cell has collected.
func (c *cell) finish() Execution {
	c.execution.Stdout, c.execution.StdoutDropped = c.stdout.finish()
	c.execution.Stderr, c.execution.StderrDropped = c.stderr.finish()
	return c.execution
}
