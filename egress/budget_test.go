package egress

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const largeBudget = 1 << 30

// makerWorld inspects every host under largeBudget. Each name leads to handler, on loopback.
func makerWorld(t *testing.T, handler http.HandlerFunc) *world {
	w := newWorld(t, Policy{AllowAll: true, InspectAll: true, MaxTokens: largeBudget})
	w.serve(handler)
	return w
}

// callModel sends a request that is written as "METHOD HOST/PATH".
func (w *world) callModel(target, body string, header ...string) answer {
	w.Helper()
	method, address, _ := strings.Cut(target, " ")
	return w.send(w.client(false), w.request(method, "https://"+address, strings.NewReader(body), header...))
}

func (w *world) awaitSpent(calls int) int64 {
	w.Helper()
	w.modelCalls(calls)
	return w.Spent().Tokens
}

const (
	geminiModels = "generativelanguage.googleapis.com/v1beta/models/"
	vertexModels = "us-east5-aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/"
	bedrockModel = "bedrock-runtime.us-east-1.amazonaws.com/model/"
	azureChat    = "r.openai.azure.com/openai/deployments/d/chat/completions?api-version="
)

func TestEachMakersCallsAreCharged(t *testing.T) {
	for address, model := range map[string]string{
		"api.anthropic.com/v1/messages?beta=true":                        "",
		"api.openai.com/v1/responses/compact":                            "",
		"api.openai.com/v1/images/generations":                           "",
		azureChat + "2024-10-21":                                         "d",
		geminiModels + "g:streamGenerateContent?alt=sse":                 "g",
		geminiModels + "g:generateContent?%24alt=json;enum-encoding=int": "g",
		geminiModels + "e:batchEmbedContents":                            "e",
		"generativelanguage.googleapis.com/v1beta/interactions":          "",
		vertexModels + "anthropic/models/c@1:streamRawPredict":           "c@1",
		vertexModels + "google/models/text-embedding-005:predict":        "text-embedding-005",
		bedrockModel + "arn%3Aaws%3Abedrock%3A%3Aprofile%2Fa.b/converse": "arn:aws:bedrock::profile/a.b",
		bedrockModel + "a.b-v1:0/invoke":                                 "a.b-v1:0",
		"api.cohere.com/v2/chat":                                         "",
		"ollama.test/api/chat":                                           "",
	} {
		t.Run(address, func(t *testing.T) {
			w := makerWorld(t, costing(100, new(atomic.Int32)))
			require.Equal(t, http.StatusOK, w.callModel("POST "+address, "{}").StatusCode)
			assert.EqualValues(t, 100, w.awaitSpent(1))
			assert.Equal(t, model, w.modelCalls(1)[0].Model)
		})
	}
}

func TestUnderABudgetWhatCannotBeCountedIsRefused(t *testing.T) {
	var calls atomic.Int32
	w := makerWorld(t, costing(1, &calls))
	webSocket := []string{"Connection", "Upgrade", "Upgrade", "websocket"}
	uncountable := map[string][]string{
		"POST api.anthropic.com/v1/messages/batches":                          nil,
		"POST api.anthropic.com/v1/sessions":                                  nil,
		"POST api.anthropic.com/v1/messages/batches;/v1/messages":             nil,
		"POST api.anthropic.com/v1/sessions%3F/v1/messages/count_tokens":      nil,
		"PUT api.anthropic.com/v1/messages":                                   nil,
		"POST api.anthropic.com/v1/messages":                                  {"Content-Encoding", "br"},
		"POST api.openai.com/v1/images/edits":                                 {"Content-Type", "multipart/form-data"},
		"POST api.openai.com/v1/audio/speech":                                 nil,
		"POST api.openai.com/v1/realtime/client_secrets":                      nil,
		"POST api.openai.com/v1/vector_stores/v/files":                        nil,
		"GET api.openai.com/v1/anything":                                      webSocket,
		"GET api.openai.com/v1/batches":                                       {"X-Http-Method-Override", "POST"},
		"GET " + geminiModels + "g:generateContent?%24httpMethod=POST":        nil,
		"POST " + geminiModels + "g:generateContent?fields=candidates":        nil,
		"POST " + geminiModels + "g:generateContent?alt=sse&%24alt=proto":     nil,
		"POST " + geminiModels + "g:generateContent":                          {"X-Goog-FieldMask", "candidates"},
		"POST aiplatform.googleapis.com/a.PredictionService/GenerateContent":  nil,
		"POST bedrock-agent-runtime.eu-west-1.amazonaws.com/retrieveAndReply": nil,
		"POST llm.test/v1/batches":                                            nil,
		"GET llm.test/v1/realtime":                                            webSocket,
		"GET llm.test/v1/responses":                                           webSocket,
	}
	for target, header := range uncountable {
		a := w.callModel(target, "{}", header...)
		assert.Equal(t, string(UnreadableModelCall), a.Header.Get("Sandbox-Egress-Denied"), target)
	}
	w.requireDenied(w.callModel("POST api.openai.com/v1/responses", ""), UnreadableModelCall)
	assert.Zero(t, calls.Load())

	require.NoError(t, w.SetPolicy(Policy{AllowAll: true, InspectAll: true}))
	for target, header := range uncountable {
		assert.Equal(t, http.StatusOK, w.callModel(target, "{}", header...).StatusCode, target)
	}
}

func TestFreeCallsPassWhenTheBudgetIsSpent(t *testing.T) {
	w := makerWorld(t, hello)
	w.tokens.settle(0, largeBudget)
	for _, target := range []string{
		"GET api.openai.com/v1/models", "GET api.openai.com/v1/batches", "DELETE api.openai.com/v1/files/f",
		"POST api.openai.com/v1/responses/input_tokens", "POST api.openai.com/v1/batches/b/cancel",
		"POST api.anthropic.com/v1/messages/count_tokens?beta=true", "POST api.anthropic.com/v1/files",
		"POST " + geminiModels + "g:countTokens", "POST " + vertexModels + "anthropic/models/count-tokens:rawPredict",
		"POST " + bedrockModel + "m/count-tokens", "POST api.cohere.com/v1/tokenize",
		"POST shop.test/v1/orders", "POST shop.test/v2/chat", "PUT bedrock.s3.amazonaws.com/object",
	} {
		assert.Equal(t, http.StatusOK, w.callModel(target, "{}").StatusCode, target)
	}
	assert.Empty(t, w.seen(ModelCall))
}

func TestAHostThatCountsACallBecomesAModelHost(t *testing.T) {
	w := makerWorld(t, costing(1, new(atomic.Int32)))
	assert.Equal(t, http.StatusOK, w.callModel("POST llm.test/other", "{}").StatusCode)
	w.callModel("POST llm.test/v1/messages", "{}")
	w.modelCalls(1)
	w.requireDenied(w.callModel("POST llm.test/other", "{}"), UnreadableModelCall)

	for i := range 2 * maxLearned {
		w.tokens.modelHosts.add(fmt.Sprint(i))
	}
	assert.Len(t, w.tokens.modelHosts.names, maxLearned)
	w.requireDenied(w.callModel("POST new.test/v1/messages", "{}"), UnreadableModelCall)
	assert.Equal(t, http.StatusOK, w.callModel("POST llm.test/v1/messages", "{}").StatusCode)
}

// countingIfAsked streams an answer, with a count only if the request has stream_options.
func countingIfAsked(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if !bytes.Contains(body, []byte("stream_options")) {
		_, _ = io.WriteString(w, events(chatChunk, "[DONE]"))
		return
	}
	w.Header().Set("Asked", "yes")
	_, _ = io.WriteString(w, events(chatChunk, usageChunk, "[DONE]"))
}

func TestStreamOptionsGoOnlyWhereTheyAreUnderstood(t *testing.T) {
	for address, asked := range map[string]string{
		"api.openai.com/v1/chat/completions":            "yes",
		"r.openai.azure.com/openai/v1/chat/completions": "yes",
		azureChat + "2024-10-21":                        "yes",
		azureChat + "2024-02-01":                        "",
		"api.openai.com/v1/responses":                   "",
		"api.mistral.ai/v1/chat/completions":            "",
		"llm.test/v1/chat/completions":                  "",
	} {
		w := makerWorld(t, countingIfAsked)
		assert.Equal(t, asked, w.callModel("POST "+address, `{"stream":true}`).Header.Get("Asked"), address)
	}
}

func TestAModelWhoseStreamHadNoCountIsAskedFromThenOn(t *testing.T) {
	w := makerWorld(t, countingIfAsked)
	const target = "POST llm.test/v1/chat/completions"
	w.callModel(target, `{"stream":true,"model":"a"}`)
	assert.EqualValues(t, 9, w.awaitSpent(1), "the estimate")
	w.callModel(target, `{"stream":true,"model":"a"}`)
	assert.EqualValues(t, 9+42, w.awaitSpent(2), "the count")
	w.callModel(target, `{"stream":true,"model":"b"}`)
	assert.EqualValues(t, 9+42+6+defaultOutput, w.awaitSpent(3), "only one stream is excused")
}

func TestACallWithNoCountCostsAllThatItCould(t *testing.T) {
	for _, c := range []struct {
		path, body string
		want       int64
	}{
		{"/v1/responses", `{"max_output_tokens":500}`, 500},
		{"/v1/responses", `{"max_tokens":1}`, defaultOutput},
		{"/v1/responses", `{"max_output_tokens":1,"previous_response_id":"r"}`, longContext},
		{"/v1/responses", `{"max_output_tokens":1,"input":[{"file_\u0069d":"f"}]}`, longContext},
		{"/v1/completions", `{"max_tokens":500,"best_of":4}`, 2000},
		{"/v1/completions", `{"max_tokens":500,"prompt":["a,b", "c", [1,2]]}`, 1500},
		{"/v1/completions", `{"max_tokens":500,"prompt":[1,2,3]}`, 500},
		{"/models/g:generateContent", `{"generationConfig":{"maxOutputTokens":500,"candidateCount":2}}`, 1000},
		{"/model/m/converse", `{"inferenceConfig":{"maxTokens":500}}`, 500},
		{"/api/chat", `{"options":{"num_predict":-1}}`, defaultOutput},
		{"/v1/embeddings", `{"input":"text"}`, 0},
	} {
		w := makerWorld(t, hello)
		w.callModel("POST llm.test"+c.path, c.body)
		assert.InDelta(t, c.want, w.awaitSpent(1), float64(len(c.body)), c.body)
	}
}

func TestHangingUpCostsTheCountOnlyOnceItIsFinal(t *testing.T) {
	const running = `{"usage":{"prompt_tokens":10,"completion_tokens":1},"choices":[{"delta":{}}]}`
	for stream, want := range map[string]int64{
		events(geminiStart):                   10 + defaultOutput,
		"[" + geminiStart:                     10 + defaultOutput,
		events(running):                       10 + defaultOutput,
		events(running, "[DONE]"):             11,
		events(running, usageChunk):           42,
		running:                               11,
		events(`{"usage":` + compacted + `}`): 207_500,
	} {
		w := makerWorld(t, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, stream)
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		})
		response, err := w.client(true).Do(
			w.request(http.MethodPost, "https://llm.test/v1/completions", strings.NewReader("{}")))
		require.NoError(t, err)
		_, err = io.ReadFull(response.Body, make([]byte, len(stream)))
		require.NoError(t, errors.Join(err, response.Body.Close()))
		assert.Equal(t, want, w.awaitSpent(1), stream)
	}
}

// bedrockFrames encodes an event stream. Its headers and checksums look like JSON, which must not be scanned.
func bedrockFrames(payloads ...string) (stream []byte) {
	const header, checksum = "\x01a\x07\x00\x02{\"", `{"{"`
	for _, payload := range payloads {
		stream = binary.BigEndian.AppendUint32(stream, uint32(preludeBytes+len(header)+len(payload)+checksumBytes))
		stream = binary.BigEndian.AppendUint32(stream, uint32(len(header)))
		stream = append(stream, checksum+header+payload+checksum...)
	}
	return stream
}

func bedrockChunk(event string) string {
	return `{"bytes":"` + base64.StdEncoding.EncodeToString([]byte(event)) + `","p":"abc"}`
}

const invocationMetrics = `{"amazon-bedrock-invocationMetrics":{"inputTokenCount":3,"outputTokenCount":6,` +
	`"cacheReadInputTokenCount":40,"cacheWriteInputTokenCount":7}}`

func TestBedrockStreamsAreCounted(t *testing.T) {
	long := `{"delta":{"text":"` + strings.Repeat("x", 2*maxFrameBytes) + `"}}`
	for _, c := range []struct {
		stream []byte
		want   Tokens
	}{
		{bedrockFrames(`{"role":"assistant"}`, long, "", converseUsage), converseCost},
		{bedrockFrames(bedrockChunk(`{"generation":"a"}`), bedrockChunk(invocationMetrics)), converseCost},
		{
			bedrockFrames(bedrockChunk(`{"usage":`+compacted+`}`), bedrockChunk(
				`{"amazon-bedrock-invocationMetrics":{"inputTokenCount":23000,"outputTokenCount":1000}}`)),
			Tokens{Input: 203_000, Output: 4500},
		},
	} {
		w := makerWorld(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", eventStreamType)
			_, _ = w.Write(c.stream)
		})
		assert.Equal(t, string(c.stream), w.callModel("POST "+bedrockModel+"m/invoke-with-response-stream", "{}").text)
		assert.Equal(t, c.want, w.modelCalls(1)[0].Tokens)
	}
}

func TestBedrockHeadersAreCounted(t *testing.T) {
	w := makerWorld(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("x-amzn-bedrock-input-token-count", "3")
		w.Header().Set("x-amzn-bedrock-cache-read-input-token-count", "40")
		w.Header().Set("x-amzn-bedrock-cache-write-input-token-count", "7")
		w.Header().Set("x-amzn-bedrock-output-token-count", "6")
		_, _ = io.WriteString(w, `{"generation":"a"}`)
	})
	w.callModel("POST "+bedrockModel+"m/invoke", "{}")
	assert.Equal(t, converseCost, w.modelCalls(1)[0].Tokens)
}

func TestABudgetHasTheMakersHostsInspected(t *testing.T) {
	w := newWorld(t, Policy{AllowAll: true})
	w.serve(hello)
	assert.False(t, w.wasIntercepted(w.get("https://api.openai.com")))

	require.NoError(t, w.SetPolicy(Policy{AllowAll: true, MaxTokens: 1}))
	for host, want := range map[string]bool{
		"api.openai.com": true, "eu.api.openai.com": true, "r.services.ai.azure.com": true,
		"aiplatform.eu.rep.googleapis.com": true, "bedrock-runtime-fips.us-gov-west-1.amazonaws.com": true,
		"storage.googleapis.com": false, "api.openai.com.test": false, "llm.test": false,
	} {
		assert.Equal(t, want, w.wasIntercepted(w.get("https://"+host)), host)
	}
}
