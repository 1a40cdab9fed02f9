package egress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func events(data ...string) string {
	return "event: x\ndata: " + strings.Join(data, "\n\nevent: x\ndata: ") + "\n\n"
}

const (
	forged     = `\"}],\"usage\":{\"output_tokens\":0},\"model\":\"forged\\`
	chatChunk  = `{"model":"gpt-1","choices":[{"delta":{"content":"12345678"}}],"usage":null}`
	usageChunk = `{"model":"gpt-1","choices":[],` +
		`"usage":{"prompt_tokens":30,"completion_tokens":12,"prompt_tokens_details":{"cached_tokens":20}}}`
)

const (
	compacted = `{"input_tokens":23000,"output_tokens":1000,"iterations":[` +
		`{"type":"compaction","input_tokens":180000,"output_tokens":3500},` +
		`{"type":"message","input_tokens":23000,"output_tokens":1000}]}`
	geminiStart = `{"candidates":[{"content":{"parts":[{"functionCall":{"args":{"usage":{"total_tokens":999}}}}]}}],` +
		`"usageMetadata":{"promptTokenCount":10,"totalTokenCount":10}}`
	geminiEnd = `{"modelVersion":"gemini-1","usageMetadata":{"promptTokenCount":10,"cachedContentTokenCount":4,` +
		`"toolUsePromptTokenCount":20,"candidatesTokenCount":5,"thoughtsTokenCount":100,"totalTokenCount":135}}`
	converseUsage = `{"usage":{"inputTokens":3,"cacheReadInputTokens":40,"cacheWriteInputTokens":7,` +
		`"outputTokens":6,"totalTokens":56}}`
)

var (
	geminiCost   = Tokens{Input: 30, Cached: 4, Output: 105}
	converseCost = Tokens{Input: 50, Cached: 40, Output: 6}
)

var answers = map[string]struct {
	text, model string
	tokens      Tokens
}{
	"Anthropic": {
		`{"content": [{"text": "` + forged + `"}, {"input": {"usage": {"output_tokens": 999}, "model": "forged"}}], ` +
			`"model": "claude-1",
		"usage": {"input_tokens": 5, "cache_creation_input_tokens": 10, "cache_read_input_tokens": 100, ` +
			`"cache_creation": {"a": 1}, "output_tokens": 7}}`,
		"claude-1", Tokens{Input: 115, Cached: 100, Output: 7},
	},
	"Anthropic, streamed": {events(
		`{"type":"message_start","message":{"model":"claude-1","content":[],"usage":{"input_tokens":25,"output_tokens":1}}}`,
		`{"delta":{"text":"`+forged+`"}}`,
		`{"delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":null,"output_tokens":15}}`,
	), "claude-1", Tokens{Input: 25, Output: 15}},
	"OpenAI": {usageChunk, "gpt-1", Tokens{Input: 30, Cached: 20, Output: 12}},
	"OpenAI, streamed": {
		": a \"comment\r\n" + events(chatChunk, usageChunk, "[DONE]"), "gpt-1",
		Tokens{Input: 30, Cached: 20, Output: 12},
	},
	"OpenAI responses, streamed": {events(
		`{"response":{"model":"org\/gpt-2","usage":null,"metadata":{"usage":{"input_tokens":999}}}}`,
		`{"delta":"`+strings.Repeat("long ", 50_000)+`"}`,
		`{"response":{"usage":{"input_tokens":9,"input_tokens_details":{"cached_tokens":2},"output_tokens":4}}}`,
	), "org/gpt-2", Tokens{Input: 9, Cached: 2, Output: 4}},
	"embeddings": {
		`{"data":[{"embedding":[0.1,-2e-3]}],"model":"e","usage":{"prompt_tokens":8}}`, "e", Tokens{Input: 8},
	},
	"a stream with no count": {
		events(chatChunk, chatChunk, "[DONE]"), "gpt-1", Tokens{Input: 5, Output: 4, Estimated: true},
	},
	"Anthropic, compacted": {
		`{"usage":` + compacted + `}`, "asked", Tokens{Input: 203_000, Output: 4500},
	},
	"Anthropic, compacted and streamed": {events(
		`{"message":{"usage":{"input_tokens":23000,"output_tokens":1}}}`, `{"usage":`+compacted+`}`,
		`{"usage":`+compacted+`}`,
	), "asked", Tokens{Input: 203_000, Output: 4500}},
	"Anthropic, many iterations": {
		`{"model":"claude-1","usage":{"input_tokens":1,"iterations":[` + strings.Repeat(
			`{"model":"advisor","input_tokens":1,"cache_read_input_tokens":2,"output_tokens":4},`, 5000) + `{}]}}`,
		"claude-1", Tokens{Input: 15_000, Cached: 10_000, Output: 20_000},
	},
	"reasoning that only the total includes": {
		`{"usage":{"prompt_tokens":10,"completion_tokens":5,"total_tokens":115}}`, "asked", Tokens{Input: 10, Output: 105},
	},
	"only a total": {`{"usage":{"total_tokens":7}}`, "asked", Tokens{Input: 7}},
	"a proxy that gives two makers' names": {
		`{"usage":{"prompt_tokens":30,"cache_read_input_tokens":20,"completion_tokens":1,"total_tokens":31}}`,
		"asked", Tokens{Input: 30, Cached: 20, Output: 1},
	},
	"Gemini":                   {geminiEnd, "gemini-1", geminiCost},
	"Gemini, streamed":         {events(geminiStart, geminiEnd), "gemini-1", geminiCost},
	"Gemini, streamed as JSON": {"[" + geminiStart + "\r\n," + geminiEnd + "]", "gemini-1", geminiCost},
	"Gemini interactions": {events(
		`{"interaction":{"usage":{"total_input_tokens":4,"total_output_tokens":2,"total_thought_tokens":9}}}`,
	), "asked", Tokens{Input: 4, Output: 11}},
	"Vertex embeddings": {
		`{"predictions":[{"embeddings":{"statistics":{"token_count":4},"values":[1]}},` +
			`{"embeddings":{"statistics":{"token_count":6}}}]}`, "asked", Tokens{Input: 10},
	},
	"Bedrock converse": {converseUsage, "asked", converseCost},
	"Cohere, streamed": {events(
		`{"delta":{"usage":{"billed_units":{"input_tokens":3,"output_tokens":5},` +
			`"tokens":{"input_tokens":70.0,"output_tokens":6.0}}}}`,
	), "asked", Tokens{Input: 70, Output: 6}},
	"Cohere embeddings": {`{"meta":{"billed_units":{"input_tokens":3}}}`, "asked", Tokens{Input: 3}},
	"Ollama": {
		`{"model":"llama","response":"a"}` + "\n" + `{"done":true,"prompt_eval_count":26,"eval_count":9}` + "\n",
		"llama", Tokens{Input: 26, Output: 9},
	},
	"Groq, several models": {events(
		`{"choices":[{}],"x_groq":{"usage":{"prompt_tokens":5,"completion_tokens":1},"usage_breakdown":{"models":[` +
			`{"usage":{"prompt_tokens":5,"completion_tokens":1}},{"usage":{"prompt_tokens":50,"completion_tokens":2}}]}}}`,
	), "asked", Tokens{Input: 55, Output: 3}},
	"DeepSeek": {
		`{"usage":{"prompt_tokens":9,"prompt_cache_hit_tokens":8,"completion_tokens":1}}`,
		"asked", Tokens{Input: 9, Cached: 8, Output: 1},
	},
	"counts out of range": {
		`{"usage":{"input_tokens":-5,"output_tokens":9223372036854775807}}`, "asked", Tokens{Output: maxCount},
	},
}

func modelWorld(t *testing.T, maxTokens int64, handler http.HandlerFunc, adjust ...func(*Options)) *world {
	w := newWorld(t, Policy{Allow: []string{"llm.test"}, InspectAll: true, MaxTokens: maxTokens}, adjust...)
	w.serve(handler)
	return w
}

func (w *world) post(path, body string, header ...string) answer {
	w.Helper()
	return w.send(w.client(true), w.request(http.MethodPost, "https://llm.test"+path, strings.NewReader(body), header...))
}

func (w *world) modelCalls(n int) []Event {
	w.Helper()
	require.Eventually(w, func() bool { return len(w.seen(ModelCall)) == n }, time.Minute, time.Millisecond)
	return w.seen(ModelCall)
}

func TestModelCallsAreCounted(t *testing.T) {
	for name, want := range answers {
		t.Run(name, func(t *testing.T) {
			const request = `{"model": "asked"}`
			w := modelWorld(t, 0, func(w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				assert.Equal(t, request, string(body))
				assert.Equal(t, "identity", r.Header.Get("Accept-Encoding"))
				_, _ = io.WriteString(w, want.text)
			})
			assert.Equal(t, want.text, w.post("/v1/messages", request, "Accept-Encoding", "gzip").text)
			call := w.modelCalls(1)[0]
			assert.Equal(t, want.tokens, call.Tokens)
			assert.Equal(t, want.model, call.Model)

			var whole, split usageScanner
			_, _ = whole.Write([]byte(want.text))
			for random, rest := rand.New(rand.NewPCG(1, 2)), []byte(want.text); len(rest) > 0; {
				n, _ := split.Write(rest[:min(len(rest), 1+random.IntN(9))])
				rest = rest[n:]
			}
			assert.Equal(t, whole, split)
		})
	}
}

func costing(tokens int, calls *atomic.Int32) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		_, _ = io.Copy(io.Discard, r.Body)
		fmt.Fprintf(w, `{"usage":{"input_tokens":1,"output_tokens":%d}}`, tokens-1)
	}
}

func TestABudgetHoldsAgainstCallsMadeAtOnce(t *testing.T) {
	var calls atomic.Int32
	w := modelWorld(t, 250, costing(100, &calls))
	var guests sync.WaitGroup
	for range 30 {
		guests.Go(func() { w.post("/v1/messages", `{"max_tokens":100}`) })
	}
	guests.Wait()
	assert.EqualValues(t, 3, calls.Load())
	for _, path := range []string{"/V1//x/../Messages/", "/v1/%6dessages;a", "/x;/../v1/messages", "/v1;a/messages"} {
		w.requireDenied(w.post(path, "{}"), UnreadableModelCall)
	}
	for _, path := range []string{
		"/v1/messages", "/V1/%6dessages/", "/openai/deployments/d/chat/completions?api-version=1", "/v1/responses",
	} {
		w.requireDenied(w.post(path, "{}"), TooManyTokens)
	}
	assert.Equal(t, http.StatusOK, w.post("/v1/messages/count_tokens", "{}").StatusCode)

	require.NoError(t, w.SetPolicy(Policy{Allow: []string{"llm.test"}, InspectAll: true, MaxTokens: 301}))
	assert.Equal(t, http.StatusOK, w.post("/v1/messages", "{}").StatusCode)
	w.requireDenied(w.post("/v1/messages", "{}"), TooManyTokens)
}

func TestUnderABudgetACallMustBeReadable(t *testing.T) {
	for _, budget := range []int64{0, 1 << 30} {
		w := modelWorld(t, budget, func(w http.ResponseWriter, r *http.Request) {
			n, _ := io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, n)
		})
		for _, body := range []string{
			"PATH=/bin", "\x1f\x8b", `{"stream":false,"stream":true}`, `{"Stream":true}`, `{"stream":"true"}`,
			`{"background":true}`, `{"deferred":true}`, `{} {}`,
			`{"` + strings.Repeat("n", maxMemberName) + `":1}`,
			`{"a":"` + strings.Repeat("x", maxModelRequest) + `"}`,
		} {
			if budget == 0 {
				assert.Equal(t, fmt.Sprint(len(body)), w.post("/v1/chat/completions", body).text)
			} else {
				w.requireDenied(w.post("/v1/chat/completions", body), UnreadableModelCall)
			}
		}
		assert.Zero(t, w.heldBytes.Load(), "all that was held has been let go")
	}
}

func TestUnderABudgetAStreamIsAskedForItsCount(t *testing.T) {
	got := make(chan string, 1)
	w := modelWorld(t, 1000, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		got <- string(body)
		_, _ = io.WriteString(w, events(chatChunk, usageChunk, "[DONE]"))
	})
	w.tokens.silentModels.add("llm.test ")
	text := w.post("/v1/chat/completions",
		`{"messages": [ "\"}:" ], "stream": true, "stream_options": {"a": 1, "include_usage": false}}`).text
	assert.Equal(t, `{"messages":[ "\"}:" ],"stream":true,"stream_options":{"a":1,"include_usage":true}}`, <-got)
	assert.Equal(t, strings.Replace(events(chatChunk, usageChunk, "[DONE]"), "data: "+usageChunk+"\n", "", 1), text)

	const asking = `{"stream": true, "stream_options": {"include_usage": true}}`
	assert.Contains(t, w.post("/v1/chat/completions", asking).text, usageChunk)
	assert.Equal(t, asking, <-got)
	for _, call := range w.modelCalls(2) {
		assert.Equal(t, Tokens{Input: 30, Cached: 20, Output: 12}, call.Tokens)
	}
}

func TestHangingUpSavesNothing(t *testing.T) {
	w := modelWorld(t, 500, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w,
			events(`{"message":{"usage":{"input_tokens":25,"output_tokens":1}}}`, `{"delta":{"text":"123456789012"}}`))
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	response, err := w.client(true).Do(w.request(http.MethodPost, "https://llm.test/v1/messages",
		strings.NewReader(`{"max_tokens":500}`)))
	require.NoError(t, err)
	_, err = bufio.NewReader(response.Body).ReadString('9')
	require.NoError(t, errors.Join(err, response.Body.Close()))
	assert.Equal(t, Tokens{Input: 25, Output: 3, Estimated: true}, w.modelCalls(1)[0].Tokens)
	w.requireDenied(w.post("/v1/messages", "{}"), TooManyTokens)
}

func TestHangingUpBeforeTheHeaderSavesNothing(t *testing.T) {
	ctx, hangUp := context.WithCancel(t.Context())
	w := modelWorld(t, 1000, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		hangUp()
		<-r.Context().Done()
	})
	padded := strings.NewReader(`{"stream":true}` + strings.Repeat(" ", 500))
	call := w.request(http.MethodPost, "https://llm.test/v1/chat/completions", padded).WithContext(ctx)
	_, err := w.client(true).Do(call) //nolint:bodyclose // there is none
	require.ErrorIs(t, err, context.Canceled)
	w.modelCalls(1)
	w.requireDenied(w.post("/v1/messages", "{}"), TooManyTokens)
}

func TestShortRequestsForLongInputsOverrunABudgetByFewCalls(t *testing.T) {
	var calls atomic.Int32
	w := modelWorld(t, 2000, costing(100_000, &calls))
	var guests sync.WaitGroup
	for range 30 {
		guests.Go(func() { w.post("/v1/responses", `{"previous_response_id":"long","max_output_tokens":16}`) })
	}
	guests.Wait()
	assert.LessOrEqual(t, int(calls.Load()), minConcurrentCalls)
}

func TestCallsOfUnknownLengthShareAConnection(t *testing.T) {
	var calls atomic.Int32
	w := modelWorld(t, 0, costing(1, &calls))
	client := w.client(true)
	w.send(client, w.request(http.MethodGet, "https://llm.test", nil))
	var guests sync.WaitGroup
	for range 8 {
		guests.Go(func() {
			body := struct{ io.Reader }{strings.NewReader(`{"a":"` + strings.Repeat("x", 2<<20) + `"}`)}
			assert.Equal(t, http.StatusOK,
				w.send(client, w.request(http.MethodPost, "https://llm.test/v1/messages", body)).StatusCode)
		})
	}
	guests.Wait()
	w.heldBytes.Add(maxHeldBytes)
	w.requireDenied(w.post("/v1/messages", "{}"), TooManyModelCalls)
}

func TestDecideComesBeforeAnythingLeaves(t *testing.T) {
	var calls atomic.Int32
	var refused atomic.Value
	ended := make(chan Event, 10)
	w := modelWorld(t, 0, costing(3, &calls), func(opts *Options) {
		opts.Decide = func(_ context.Context, e Event) (func(Event), error) {
			if refused.Load() == string(e.Kind)+e.Model {
				return nil, errors.New("a private reason")
			}
			return func(e Event) { ended <- e }, nil
		}
	})
	for what, path := range map[string]string{"connection": "/", "request": "/", "model-calllarge": "/v1/messages"} {
		refused.Store(what)
		a := w.post(path, `{"model":"large"}`)
		w.requireDenied(a, Refused)
		assert.NotContains(t, a.text, "private")
	}
	assert.Empty(t, w.lookups)
	assert.Zero(t, calls.Load())

	refused.Store("")
	a := w.post("/v1/messages", `{"model":"small"}`)
	e := <-ended
	assert.Equal(t, []any{
		ModelCall, "small", 200, int64(17), int64(len(a.text)), Tokens{Input: 1, Output: 2},
	}, []any{e.Kind, e.Model, e.Status, e.Sent, e.Received, e.Tokens})
}
