package egress

import (
	"iter"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
)

// A modelAPI is a kind of call whose cost the gateway can count.
type modelAPI struct {
	// path matches the end of the call's path.
	path *regexp.Regexp
	// needsModelHost is for a path that is too common to mean a model call on any other host.
	needsModelHost bool
	// limits and choices name the members that limit the output and that multiply it. Each API has its own, or a
	// guest could make a call look cheap with a member that the server ignores.
	limits, choices []string
	hasNoOutput     bool
	// mayOmitUsage says that a stream may have no count unless stream_options asks for one.
	mayOmitUsage bool
}

func pathEnding(patterns ...string) *regexp.Regexp { return anyOf("(?is)", "$", patterns...) }

var modelAPIs = []modelAPI{
	{path: pathEnding(`/v1/messages`, `:(stream)?rawPredict`), limits: []string{"max_tokens"}, choices: []string{"n"}},
	{path: pathEnding(`/v1/complete`), limits: []string{"max_tokens_to_sample"}},
	{
		path: pathEnding(`/completions`), mayOmitUsage: true,
		limits: []string{"max_tokens", "max_completion_tokens"}, choices: []string{"n", "best_of"},
	},
	{path: pathEnding(`/(v1|openai)/responses`), limits: []string{"max_output_tokens"}},
	{path: pathEnding(`/responses/compact`, `/images/(generations|edits)`), choices: []string{"n"}},
	{
		path:   pathEnding(`:(stream)?generateContent`),
		limits: []string{"generationConfig.maxOutputTokens", "generation_config.max_output_tokens"},
		choices: []string{
			"generationConfig.candidateCount", "generationConfig.candidate_count",
			"generation_config.candidateCount", "generation_config.candidate_count",
		},
	},
	{
		path: pathEnding(`/v1[a-z0-9]*/(.+/)?interactions`), needsModelHost: true,
		limits: []string{"generation_config.max_output_tokens"},
	},
	{path: pathEnding(`/model/.+/converse(-stream)?`), limits: []string{"inferenceConfig.maxTokens"}},
	{
		path:   pathEnding(`/model/.+/invoke(-with-response-stream)?`),
		limits: []string{"max_tokens", "max_gen_len", "inferenceConfig.maxTokens"}, choices: []string{"n"},
	},
	{path: pathEnding(`/api/(chat|generate)`), limits: []string{"options.num_predict"}},
	{
		path: pathEnding(`/v[12]/chat`, `/v1/generate`), needsModelHost: true,
		limits: []string{"max_tokens"}, choices: []string{"num_generations"},
	},
	{
		path: pathEnding(
			`/embeddings`, `/api/embed`, `:embedContent`, `:batchEmbedContents`, `/cachedContents`,
			`/publishers/google/models/[^/]*embedding[^/]*:predict`,
		),
		hasNoOutput: true,
	},
	{path: pathEnding(`/v[12]/(embed|rerank)`), needsModelHost: true, hasNoOutput: true},
}

// passiveMethods spend no tokens on any path.
var passiveMethods = []string{http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodDelete}

// freePaths matches the POSTs that spend no tokens.
var freePaths = pathEnding(
	`/messages/count_tokens`, `/responses/input_tokens`, `:(count|compute)Tokens`, `/model/.+/count-tokens`,
	`/publishers/anthropic/models/count-tokens:rawPredict`, `/(de)?tokenize(-text)?`,
	`/v1/moderations`, `/v1/check-api-key`, `/api/show`, `[/:]cancel`,
	`/(v1|v1beta|openai)/files`, `/v1/uploads(/[^/]+/(parts|complete))?`,
)

// uncountablePaths matches the calls that spend tokens out of the gateway's sight. They are refused on every host,
// so that a guest gains nothing by making them before the gateway has learned that the host is a model host.
var uncountablePaths = pathEnding(
	`/(v1|openai|messages)/batches`, `/v1/batch/jobs`, `/async/chat/completions`, `/async-invoke`,
	`:batchGenerateContent`, `:asyncBatchEmbedContent`, `/batchPredictionJobs`, `/model-invocation-job`,
	`/(v1|openai)/realtime(/.*)?`, `BidiGenerateContent[a-z]*`, `/invoke-with-bidirectional-stream`,
	`/(v1|openai)/threads/(.+/)?runs(/.+/submit_tool_outputs)?`, `/(v1|openai)/evals/.+/runs`, `/fine_tuning/jobs`,
	`/audio/(speech|transcriptions|translations)`,
)

// maxModelPath is how much of the end of a path is matched. It leaves room for the longest model ID of Bedrock's.
const maxModelPath = 2560

var (
	pathParameters = regexp.MustCompile(`;[^/]*`)
	modelInPath    = regexp.MustCompile(`/models/([^/:]+):\w+$|/model/(.+)/[\w-]+$|/deployments/([^/]+)/`)
)

// A modelPath holds each way in which a server might read a request's path.
type modelPath []string

func modelPathOf(u *url.URL) modelPath {
	whole := strings.ReplaceAll(u.Path, `\`, "/")
	cut, _, _ := strings.Cut(whole, ";")
	readings := modelPath{whole, cut, pathParameters.ReplaceAllString(whole, "")}
	for i, reading := range readings {
		reading = path.Clean(reading)
		readings[i] = reading[max(0, len(reading)-maxModelPath):]
	}
	return slices.Compact(readings)
}

func (p modelPath) matches(pattern *regexp.Regexp) bool {
	return slices.ContainsFunc(p, pattern.MatchString)
}

// api returns the API that has this path, or nil.
func (p modelPath) api(isModelHost bool) *modelAPI {
	for i, api := range modelAPIs {
		if (isModelHost || !api.needsModelHost) && p.matches(api.path) {
			return &modelAPIs[i]
		}
	}
	return nil
}

// model returns the model that the path names, as Google's, Bedrock's and Azure's paths do, or "".
func (p modelPath) model() string {
	match := modelInPath.FindStringSubmatch(p[0])
	if match == nil {
		return ""
	}
	return strings.Join(match[1:], "")
}

// classify returns the API of a model call, or nil for any other request. isAccountable says that the request
// either spends no tokens, or spends them where the gateway can count them.
func classify(req *http.Request, host string, isModelHost bool) (_ *modelAPI, isAccountable bool) {
	p := modelPathOf(req.URL)
	isPost := strings.EqualFold(req.Method, http.MethodPost)
	isPlain := isPlainRequest(req)
	isPassive := slices.Contains(passiveMethods, req.Method)
	if isPlain && (isPassive || isPost && p.matches(freePaths)) {
		return nil, true
	}
	if p.matches(uncountablePaths) {
		return nil, false
	}
	api := p.api(isModelHost)
	switch {
	case api == nil:
		return nil, !isModelHost
	case !isPost:
		return nil, false
	}
	return api, isPlain && !isEncoded(req.Header) && !reshapesAnswer(req, host, p)
}

// isPlainRequest reports whether every server takes req for one request with the method and the path that it shows.
func isPlainRequest(req *http.Request) bool {
	if isAmbiguousRequest(req) || strings.Contains(req.URL.Path, "?") || req.Header["Upgrade"] != nil {
		return false
	}
	for name := range parametersOf(req.URL) {
		if name == "httpmethod" || name == "httpheaders" || name == "_method" {
			return false
		}
	}
	return true
}

// isEncoded reports whether a server would read a body as something other than the JSON that it may look like.
func isEncoded(header http.Header) bool {
	encoding := strings.ToLower(strings.Join(header["Content-Encoding"], ","))
	kind := strings.ToLower(strings.Join(header["Content-Type"], ","))
	return encoding != "" && encoding != "identity" ||
		strings.Contains(kind, "multipart") || strings.Contains(kind, "proto") || strings.Contains(kind, "grpc")
}

// reshapesAnswer reports whether a call to one of Google's APIs has a system parameter that could take the count out
// of the answer, such as fields or alt=proto.
func reshapesAnswer(req *http.Request, host string, p modelPath) bool {
	hasVerb := strings.Contains(path.Base(p[0]), ":")
	if !hasVerb && !strings.HasSuffix(host, ".googleapis.com") {
		return false
	}
	for name, value := range parametersOf(req.URL) {
		isJSON := name == "alt" && slices.Contains([]string{"json", "sse", "json;enum-encoding=int"}, value)
		if !isJSON && !slices.Contains([]string{"key", "prettyprint", "beta"}, name) {
			return true
		}
	}
	return req.Header["X-Goog-Fieldmask"] != nil
}

// parametersOf yields a query's parameters, with each name in lower case and without Google's optional "$". Unlike
// [url.URL.Query], it drops none that is malformed.
func parametersOf(u *url.URL) iter.Seq2[string, string] {
	return func(yield func(name, value string) bool) {
		for part := range strings.SplitSeq(u.RawQuery, "&") {
			name, value, _ := strings.Cut(part, "=")
			name = strings.TrimPrefix(strings.ToLower(unescaped(name)), "$")
			if part != "" && !yield(name, unescaped(value)) {
				return
			}
		}
	}
}

func unescaped(text string) string {
	if plain, err := url.QueryUnescape(text); err == nil {
		return plain
	}
	return text
}
