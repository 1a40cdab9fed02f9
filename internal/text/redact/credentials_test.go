package redact

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNamesThatSayTheyAreSecret(t *testing.T) {
	for name := range strings.FieldsSeq(`API_TOKEN GITHUB_TOKEN2 token AWS_SECRET_ACCESS_KEY
		PGPASSWORD MYSQL_PWD DB_PASS
		OPENAI_API_KEY apiKey X-Api-Key npm_config__authToken SSHPASS SENTRY_DSN SLACK_WEBHOOK_URL
		VAULT_SECRET_ID GH_PAT Authorization --client-secret SECRET_KEY_BASE`) {
		assert.True(t, IsSecretName(name), name)
	}
	for name := range strings.FieldsSeq(`PATH PWD OLDPWD HOME MONKEY KEYBOARD MAX_TOKENS TOKENIZERS_PARALLELISM BYPASS
		SSH_AUTH_SOCK GIT_AUTHOR_NAME TOKEN_FILE AUTH_URL PUBLIC_KEY --password-stdin`) {
		assert.False(t, IsSecretName(name), name)
	}
}

func starred(text string, spans []Span) string {
	masked := []byte(text)
	for _, span := range spans {
		fill(masked[span.Start:span.End])
	}
	return string(masked)
}

// In these texts, each credential is between « and ».
func TestCredentialsInText(t *testing.T) {
	filler := strings.Repeat("dummy0", 6)
	for _, marked := range []string{
		"use «ghp_" + filler + "» here", "«github_pat_1_" + filler + "»", "/bot/«sk-ant-" + filler + "»/x",
		"«AKIA" + strings.ToUpper(filler[:16]) + "»", "q=%20«xoxb-1-" + filler + "»",
		"«eyJ" + filler + ".eyJhIjoxfQ.c2ln» ok",
		"-----BEGIN RSA PRIVATE KEY-----«\n" + filler + "\n»-----END RSA PRIVATE KEY-----",
		"postgres://app:«p@ss»@db.test/x", "git clone https://«" + filler + "»@git.test/r",
		"Authorization: token «dummy-value»", "curl -H 'authorization: Basic «ZHVtbXk=»' x",
		"X-Api-Key:«dummy-value»",
		"Cookie: «a=dummy; b=dummy»", "say Bearer «" + filler + "»",
		"export API_TOKEN=«dummy-value»; run", `PASSWORD="«two words»" run`, "DB_PASSWORD=«a;b(c»",
		`{"user": "me", "password": "«dummy-value»"}`, `{\"api_key\":\"«dummy-value»\"}`,
		"password = «dummy-value»",
		"https://a.test/?access_token=«dummy-value»&page=2", "tool --token «dummy-value» --verbose",
		"tool --token=«dummy-value» x",
		"curl -u me:«dummy-value» x",

		"task-" + filler, "eyJ" + filler, "sk-short", "ssh://git@git.test:22/r", "https://me:$PASSWORD@a.test",
		`curl -H "Authorization: Bearer $API_TOKEN"`, "TOKEN=${OTHER} x", "TOKEN=$(cat f) x",
		"TOKEN= run", "USE_AUTH=true",
		"sort --key=2,3n", "curl --key /etc/ssl/private/client.key", "docker run -u 1000:1000",
		"tool --token --verbose",
		"open /etc/passwd: permission denied", "secret-store:8443", "token = next(words)", "max_tokens=4096",
	} {
		var text, want string
		for i, part := range strings.Split(strings.ReplaceAll(marked, "»", "«"), "«") {
			text += part
			if i%2 == 1 {
				part = strings.Repeat("*", len(part))
			}
			want += part
		}
		assert.Equal(t, want, starred(text, Credentials(text)))
	}
}

func TestAFlagLabelsTheNextArgument(t *testing.T) {
	assert.Equal(t, "*********", starred("two words", InArgument("--password", "two words")))
	assert.Equal(t, "me:*****", starred("me:dummy", InArgument("-u", "me:dummy")))
	assert.Empty(t, InArgument("--name", "two words"))
}

func TestWhatAVariableGivesAway(t *testing.T) {
	assert.Equal(t, []string{"dummy-value"}, InVariable("API_TOKEN", "dummy-value\n"))
	assert.Contains(t, InVariable("AUTH_HEADER", "Bearer dummy-value"), "dummy-value")
	assert.Contains(t, InVariable("SIGNING_KEY", "dummy-first-line-of-it\ndummy-second-line-of-it"),
		"dummy-second-line-of-it")
	assert.Equal(t, []string{"dummy-value"}, InVariable("DATABASE_URL", "postgres://app:dummy-value@db.test"))
	assert.Empty(t, InVariable("MODE", "dummy-value"))
	assert.Empty(t, InVariable("USE_TOKEN", "true"))
}

func TestSpansLieInAnyText(t *testing.T) {
	parts := []string{
		"token", "cookie", "=", ":", " ", `"`, "'", `\`, "://", "@", "-u", "--", "Bearer", "sk-",
		"eyJ", ".", "dummy-value", "\n",
		"\xff", "-----BEGIN PRIVATE KEY-----", "-----END ",
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		chosen := make([]string, random.IntN(12))
		for i := range chosen {
			chosen[i] = parts[random.IntN(len(parts))]
		}
		text := strings.Join(chosen, "")
		for _, span := range InArgument(parts[random.IntN(len(parts))], text) {
			require.True(t, 0 <= span.Start && span.Start < span.End && span.End <= len(text), "%q: %v", text, span)
		}
	}
}

func BenchmarkCredentials(b *testing.B) {
	for name, unit := range map[string]string{
		"compiler": "-I/usr/include/x -DNAME=1 -o out/main.o ", "labels": `token="`, "flags": "-u '", "prefixes": "sk-",
	} {
		b.Run(name, func(b *testing.B) {
			text := strings.Repeat(unit, (200<<10)/len(unit))
			b.SetBytes(int64(len(text)))
			for b.Loop() {
				Credentials(text)
			}
		})
	}
}
