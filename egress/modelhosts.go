package egress

import (
	"regexp"
	"strings"
	"sync"
)

// maxLearned bounds each [learnedSet].
const maxLearned = 1024

const awsRegion = `[a-z]{2,4}(-[a-z]+)+-\d+`

// anyOf compiles a pattern that matches any of patterns, between prefix and suffix.
func anyOf(prefix, suffix string, patterns ...string) *regexp.Regexp {
	return regexp.MustCompile(prefix + "(?:" + strings.Join(patterns, "|") + ")" + suffix)
}

// wellKnownModelHosts matches the hosts of the makers' own APIs.
var wellKnownModelHosts = anyOf("^", "$",
	`api\.anthropic\.com`,
	`(.+\.)?api\.openai\.com`,
	`.+\.(openai|cognitiveservices|(services|models|inference)\.ai)\.azure\.(com|us|cn)`,
	`.+\.api\.cognitive\.microsoft\.com`,
	`(generativelanguage|claude|([a-z0-9-]+-)?aiplatform)(\.mtls|\.[a-z0-9-]+\.rep)?\.googleapis\.com`,
	`(bedrock(-runtime|-agent-runtime|-mantle)?(-fips)?|aws-external-anthropic)\.`+awsRegion+
		`\.(amazonaws\.com|api\.aws)`,
	`(api|codestral)\.mistral\.ai`,
	`api\.cohere\.(com|ai)`,
	`api\.groq\.com`,
	`(.+\.)?api\.x\.ai`,
	`api\.deepseek\.com`,
	`(.+\.)?openrouter\.ai`,
	`ollama\.com`,
)

// isModelHost reports whether host is a maker's own, or has answered a model call with a count.
func (b *tokenBudget) isModelHost(host string) bool {
	return wellKnownModelHosts.MatchString(host) || b.modelHosts.has(host)
}

// A learnedSet holds up to maxLearned names that a gateway has learned from servers' answers.
type learnedSet struct {
	mu    sync.Mutex // guards names
	names map[string]bool
}

// add does nothing if the set is full.
func (s *learnedSet) add(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil {
		s.names = map[string]bool{}
	}
	if len(s.names) < maxLearned {
		s.names[name] = true
	}
}

func (s *learnedSet) has(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.names[name]
}

func (s *learnedSet) isFull() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.names) == maxLearned
}
