package interpreter

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// listening returns an exchange whose kernel is about to run a cell.
func listening() *exchange {
	t := newExchange(Python)
	t.cell = &cell{isMuted: func() bool { return false }}
	t.stdout.onText = func(text []byte) { t.cell.print(false, text) }
	return t
}

func (t *exchange) frame(flags int, piece string) string {
	return fmt.Sprintf("\x00%s%d%s\n", t.token, flags, piece)
}

func (t *exchange) framed(message string) string {
	var frames strings.Builder
	frames.WriteString(t.frame(firstPiece, ""))
	for ; len(message) > 4000; message = message[4000:] {
		frames.WriteString(t.frame(0, message[:4000]))
	}
	return frames.String() + t.frame(lastPiece, message)
}

func TestOutputIsTheSameHoweverItIsCut(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		x := listening()
		texts := rapid.SliceOfN(rapid.OneOf(rapid.String(), rapid.Just("\x00"+x.token[:25])), 2, 2).Draw(r, "texts")
		sent := "earlier" + newExchange(Python).
			framed("done") + x.framed("ready") + x.frame(firstPiece, "result {cut short") +
			x.frame(firstPiece, `result {"te`) + texts[0] + x.frame(lastPiece,
			`xt": "é"}`) + texts[1] + x.framed("done") + "later"
		for sent != "" {
			n := rapid.IntRange(1, min(len(sent), 50)).Draw(r, "size")
			require.NoError(r, x.stdout.feed([]byte(sent[:n])))
			sent = sent[n:]
		}
		assert.True(r, x.stdout.done)
		assert.Equal(r, Execution{Stdout: texts[0] + texts[1], Results: []Result{{Text: "é"}}}, x.cell.finish())
	})
}

func TestBadMessagesAreRefused(t *testing.T) {
	for want, messages := range map[string][]string{
		"no such message":         {"\x1b[2J"},
		"message is longer":       {strings.Repeat("x", maxMessage+1)},
		"unexpected end":          {"result {"},
		"illegal base64":          {`result {"png": "!"}`},
		"only one value":          {`result {"isMain": true}`, `result {"isMain": true}`},
		"table is longer":         {`result {"table": {"rows": [` + strings.Repeat("[],", maxTable) + `[]]}}`},
		"a plain value":           {`result {"table": {"columns": ["a"], "rows": [[[1]]]}}`},
		"value for each column":   {`result {"table": {"columns": ["a"], "rows": [[]]}}`},
		"cannot unmarshal string": {`count "1"`},
	} {
		x := listening()
		sent := []byte(x.framed("ready"))
		for _, message := range messages {
			sent = append(sent, x.framed(message)...)
		}
		err := x.stdout.feed(sent)
		require.ErrorIs(t, err, errProtocol)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "\x1b")
	}
	for _, rest := range []string{"\n", strings.Repeat("3", maxFrame), "3done\n"} {
		x := listening()
		assert.ErrorIs(t, x.stdout.feed([]byte("\x00"+x.token+rest)), errProtocol)
	}
}

func TestResultsAreBoundedTogether(t *testing.T) {
	c := listening().cell
	for range 4 {
		require.NoError(t, c.record("result", fmt.Appendf(nil, `{"text": "%s"}`, strings.Repeat("x", 9<<20))))
	}
	assert.Equal(t, []int{3, 1}, []int{len(c.finish().Results), c.finish().ResultsDropped})
}

func TestTheMainResultTakesNoRoomFromOthers(t *testing.T) {
	c := listening().cell
	require.NoError(t, c.record("result", []byte(`{"isMain": true}`)))
	for range 257 {
		require.NoError(t, c.record("result", []byte(`{}`)))
	}
	assert.Equal(t, []int{257, 1}, []int{len(c.finish().Results), c.finish().ResultsDropped})
}
