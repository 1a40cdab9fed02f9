package egress

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func writeInPieces(w io.Writer, data []byte, size uint8) {
	for piece := range slices.Chunk(data, int(size)+1) {
		_, _ = w.Write(piece)
	}
}

func FuzzUsageScanner(f *testing.F) {
	for _, seed := range []string{
		events(chatChunk, usageChunk, "[DONE]"), `{"usage":` + compacted + `}`, "[" + geminiEnd, `{"eval_count":1e999}}:`,
	} {
		f.Add([]byte(seed), uint8(0))
	}
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		var whole, split usageScanner
		_, _ = whole.Write(data)
		writeInPieces(&split, data, size)
		require.Equal(t, whole, split)
		require.LessOrEqual(t, len(whole.text), maxModelName)
		cost := whole.tokens()
		require.GreaterOrEqual(t, min(cost.Cached, cost.Input-cost.Cached, cost.Output), int64(0))
	})
}

func FuzzEventStream(f *testing.F) {
	f.Add(bedrockFrames("", converseUsage), uint8(0))
	f.Add(bedrockFrames(bedrockChunk(invocationMetrics)), uint8(6))
	f.Add(make([]byte, 30), uint8(1))
	f.Add(bytes.Repeat([]byte{0xff}, 30), uint8(1))
	f.Fuzz(func(t *testing.T, data []byte, size uint8) {
		whole := eventStream{scanner: new(usageScanner)}
		split := eventStream{scanner: new(usageScanner)}
		_, _ = whole.Write(data)
		writeInPieces(&split, data, size)
		require.Equal(t, whole.scanner, split.scanner)
		require.LessOrEqual(t, len(whole.frame), maxFrameBytes)
	})
}

func FuzzModelRequest(f *testing.F) {
	f.Add([]byte(`{"model":"m","stream":true,"stream_options":{"a":1},"max_tokens":9,"n":2,"prompt":["a",[1]]}`))
	f.Add([]byte(`{"generationConfig":{"maxOutputTokens":9223372036854775807,"candidateCount":-1},"options":null}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		request, ok := membersOf(body)
		for i := range modelAPIs {
			c := modelCall{api: &modelAPIs[i]}
			c.read(request, modelPath{"/"})
			require.GreaterOrEqual(t, c.maxOutput, int64(0))
			require.LessOrEqual(t, len(c.model), maxModelName)
		}
		if changed := askForUsage(request); ok && changed != nil {
			require.True(t, json.Valid(changed))
		}
	})
}

// FuzzClassify checks that a POST passes a model host uncounted only if its path is free as it is written.
func FuzzClassify(f *testing.F) {
	for _, seed := range []string{
		"/v1/messages/count_tokens", "/v1/batches;/cancel", "/models/g:generateContent?%24alt=sse&%zz", "/a/../v1/files",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, target string) {
		u, err := url.ParseRequestURI(target)
		if err != nil {
			return
		}
		api, isAccountable := classify(&http.Request{Method: http.MethodPost, URL: u}, "llm.test", true)
		if api == nil && isAccountable {
			require.Regexp(t, freePaths, strings.TrimSuffix(u.Path, "/"))
		}
		require.Contains(t, path.Clean(strings.ReplaceAll(u.Path, `\`, "/")), modelPathOf(u).model())
	})
}
