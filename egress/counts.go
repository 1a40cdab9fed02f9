package egress

import "strconv"

// maxCount keeps a server's figures from overflowing a sum.
const maxCount = 1 << 32

// A figure is one of the numbers in which the APIs state a cost.
type figure int

const (
	// promptTokens includes cachedTokens.
	promptTokens figure = iota
	cachedTokens
	// inputTokens excludes cacheWriteTokens and cacheReadTokens.
	inputTokens
	cacheWriteTokens
	cacheReadTokens
	// toolTokens is input that no other figure but totalTokens includes.
	toolTokens
	outputTokens
	// thoughtTokens is output that outputTokens excludes.
	thoughtTokens
	totalTokens
	numFigures
)

// usageFigures maps the path of a number within a usage object to its meaning.
var usageFigures = map[string]figure{
	// Anthropic
	"input_tokens":                inputTokens,
	"cache_creation_input_tokens": cacheWriteTokens,
	"cache_read_input_tokens":     cacheReadTokens,
	"output_tokens":               outputTokens,
	// OpenAI and compatible APIs
	"prompt_tokens":                       promptTokens,
	"prompt_tokens_details.cached_tokens": cachedTokens,
	"input_tokens_details.cached_tokens":  cachedTokens,
	"prompt_cache_hit_tokens":             cachedTokens,
	"completion_tokens":                   outputTokens,
	"total_tokens":                        totalTokens,
	// Gemini's generateContent, and Vertex's embeddings
	"promptTokenCount":        promptTokens,
	"cachedContentTokenCount": cachedTokens,
	"toolUsePromptTokenCount": toolTokens,
	"candidatesTokenCount":    outputTokens,
	"thoughtsTokenCount":      thoughtTokens,
	"totalTokenCount":         totalTokens,
	"token_count":             promptTokens,
	// Gemini's interactions
	"total_input_tokens":    promptTokens,
	"total_cached_tokens":   cachedTokens,
	"total_tool_use_tokens": toolTokens,
	"total_output_tokens":   outputTokens,
	"total_thought_tokens":  thoughtTokens,
	// Bedrock's converse
	"inputTokens":           inputTokens,
	"cacheWriteInputTokens": cacheWriteTokens,
	"cacheReadInputTokens":  cacheReadTokens,
	"outputTokens":          outputTokens,
	"totalTokens":           totalTokens,
	// Bedrock's invocation metrics
	"inputTokenCount":           inputTokens,
	"cacheWriteInputTokenCount": cacheWriteTokens,
	"cacheReadInputTokenCount":  cacheReadTokens,
	"outputTokenCount":          outputTokens,
	// Cohere
	"tokens.input_tokens":        promptTokens,
	"billed_units.input_tokens":  promptTokens,
	"cached_tokens":              cachedTokens,
	"tokens.output_tokens":       outputTokens,
	"billed_units.output_tokens": outputTokens,
}

// bareFigures are Ollama's, which has no usage object.
var bareFigures = map[string]figure{"prompt_eval_count": promptTokens, "eval_count": outputTokens}

// headerFigures are the headers in which Bedrock counts an answer that is not streamed.
var headerFigures = map[string]figure{
	"X-Amzn-Bedrock-Input-Token-Count":             inputTokens,
	"X-Amzn-Bedrock-Cache-Write-Input-Token-Count": cacheWriteTokens,
	"X-Amzn-Bedrock-Cache-Read-Input-Token-Count":  cacheReadTokens,
	"X-Amzn-Bedrock-Output-Token-Count":            outputTokens,
}

// parseCount returns the count in text, at most maxCount, or 0. Cohere's counts may have a fraction.
func parseCount(text string) int64 {
	n, _ := strconv.ParseFloat(text, 64) // 0 if malformed, and infinite if out of range
	if n > 0 {
		return int64(min(n, maxCount))
	}
	return 0
}

// counts holds a value for each figure.
type counts [numFigures]int64

// raise keeps the larger value, since a stream's counts are running totals.
func (c *counts) raise(f figure, n int64) { c[f] = max(c[f], n) }

func (c *counts) add(f figure, n int64) { c[f] = min(c[f]+n, maxCount) }

// tokens adds the figures up. What only the total accounts for is output, such as xAI's reasoning, unless the total
// is all that there is, as for some embeddings.
func (c *counts) tokens() Tokens {
	input := max(c[promptTokens], c[inputTokens]+c[cacheWriteTokens]+c[cacheReadTokens]) + c[toolTokens]
	output := c[outputTokens] + c[thoughtTokens]
	if input == 0 {
		input = max(0, c[totalTokens]-output)
	}
	return Tokens{
		Input:  input,
		Cached: min(input, max(c[cachedTokens], c[cacheReadTokens])),
		Output: max(output, c[totalTokens]-input),
	}
}
