package interpreter

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxOutput      = 1 << 20
	maxResults     = 256
	maxResultBytes = 32 << 20
	// maxTable is far below maxMessage, since each small value grows when it is decoded.
	maxTable = 1 << 20
	maxError = 1 << 20
)

// A cell gathers an Execution, within bounds.
type cell struct {
	code    string
	opts    RunOptions
	isMuted func() bool

	execution      Execution
	stdout, stderr transcript
	// results and resultBytes count those that are kept, besides the main one.
	results, resultBytes int
	hasMain              bool
}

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

func (c *cell) record(kind string, body []byte) error {
	switch kind {
	case "count":
		return json.Unmarshal(body, &c.execution.Count)
	case "result":
		return c.addResult(body)
	case "error":
		if len(body) > maxError {
			return fmt.Errorf("it is longer than %d bytes", maxError)
		}
		return json.Unmarshal(body, &c.execution.Error)
	}
	return errors.New("there is no such message")
}

func (c *cell) addResult(body []byte) error {
	var sent struct {
		Result
		Table json.RawMessage `json:"table"`
	}
	err := json.Unmarshal(body, &sent)
	result := sent.Result
	if err == nil && sent.Table != nil {
		result.Table, err = decodeTable(sent.Table)
	}
	if err != nil {
		return err
	}
	if result.IsMain && c.hasMain {
		return errors.New("a cell has only one value")
	}
	c.hasMain = c.hasMain || result.IsMain

	cost := len(body) + 16*len(sent.Table)
	switch {
	case result.IsMain:
		c.execution.Results = append(c.execution.Results, result)
	case c.results < maxResults && c.resultBytes+cost <= maxResultBytes:
		c.execution.Results = append(c.execution.Results, result)
		c.results, c.resultBytes = c.results+1, c.resultBytes+cost
	default:
		c.execution.ResultsDropped++
	}
	if c.opts.OnResult != nil && !c.isMuted() {
		c.opts.OnResult(result)
	}
	return nil
}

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

func (c *cell) finish() Execution {
	c.execution.Stdout, c.execution.StdoutDropped = c.stdout.finish()
	c.execution.Stderr, c.execution.StderrDropped = c.stderr.finish()
	return c.execution
}

// A transcript keeps the start and the end of a text, in whole characters.
type transcript struct {
	kept []byte
	// headSize is set, and counts the start, once the text has been too long.
	headSize int
	dropped  int64
}

func (t *transcript) add(text string) {
	if t.kept = append(t.kept, text...); len(t.kept) > 2*maxOutput {
		t.shorten()
	}
}

func (t *transcript) shorten() {
	if len(t.kept) <= maxOutput {
		return
	}
	if t.headSize == 0 {
		t.headSize = len(wholeRunes(t.kept, maxOutput/2))
	}
	tail := len(t.kept) - maxOutput/2
	for !utf8.RuneStart(t.kept[tail]) {
		tail++
	}
	t.dropped += int64(tail - t.headSize)
	t.kept = append(t.kept[:t.headSize], t.kept[tail:]...)
}

func (t *transcript) finish() (text string, dropped int64) {
	t.shorten()
	return string(t.kept), t.dropped
}

// wholeRunes cuts UTF-8 that is longer than size.
func wholeRunes[Text string | []byte](text Text, size int) Text {
	for !utf8.RuneStart(text[size]) {
		size--
	}
	return text[:size]
}
