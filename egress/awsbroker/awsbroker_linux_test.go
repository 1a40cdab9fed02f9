package awsbroker

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// guestOf returns a client behind a gateway whose broker uses the usual chain, and the guest's placeholders.
func guestOf(t *testing.T, route egress.Route) (*http.Client, aws.Credentials) {
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_ACCESS_KEY_ID", brokertest.KeyID)
	t.Setenv("AWS_SECRET_ACCESS_KEY", brokertest.SecretKey)
	gateway, err := egress.New(egress.Policy{
		Allow: []string{route.Host}, Routes: []egress.Route{route},
		Brokers: []egress.Broker{{Name: "AWS", Protocol: Account{Host: route.Host}}},
	}, egress.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { gateway.Close() })
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(gateway.Identity().Certificate())
	transport := &http.Transport{DialContext: gateway.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots}}
	env := gateway.Env()
	return &http.Client{Transport: transport}, aws.Credentials{AccessKeyID: env["AWS_ACCESS_KEY_ID"], SecretAccessKey: env["AWS_SECRET_ACCESS_KEY"]}
}

func sendSigned(t *testing.T, client *http.Client, key aws.Credentials, req *http.Request, service string) string {
	require.NoError(t, v4.NewSigner().SignHTTP(t.Context(), key, req, "any", service, "us-east-1", time.Now()))
	response, err := client.Do(req)
	require.NoError(t, err)
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return fmt.Sprint(response.StatusCode, " ", string(text))
}

func TestARealServer(t *testing.T) {
	client, key := guestOf(t, brokertest.S3(t, webtest.NewCertificate(t, "s3.test")).Route)
	store := s3.New(s3.Options{
		Region: "us-east-1", BaseEndpoint: new("https://s3.test"), UsePathStyle: true, HTTPClient: client,
		Credentials:                credentials.StaticCredentialsProvider{Value: key},
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenSupported, RetryMaxAttempts: 1,
	})
	bucket, data := new("bucket"), strings.Repeat("0123456789", 20_000)+brokertest.KeyID
	_, err := store.CreateBucket(t.Context(), &s3.CreateBucketInput{Bucket: bucket})
	require.NoError(t, err)
	read := func(name string, part *string) string {
		object, err := store.GetObject(t.Context(), &s3.GetObjectInput{Bucket: bucket, Key: &name, Range: part})
		require.NoError(t, err)
		defer object.Body.Close()
		text, err := io.ReadAll(object.Body)
		require.NoError(t, err)
		return string(text)
	}
	const name = "a b/ü+%2F=&~(1)"
	_, err = store.PutObject(t.Context(), &s3.PutObjectInput{Bucket: bucket, Key: new(name), Body: strings.NewReader(data)})
	require.NoError(t, err)
	assert.Equal(t, data, read(name, nil))
	assert.Equal(t, "345", read(name, new("bytes=3-5")))
	listed, err := store.ListObjectsV2(t.Context(), &s3.ListObjectsV2Input{Bucket: bucket, Prefix: new("a b/ü+")})
	require.NoError(t, err)
	assert.Len(t, listed.Contents, 1)

	// Java's and MinIO's SDKs sign each chunk. Only the server's verdict on the new signatures matters.
	old := strings.Repeat("0", 64)
	var chunks []byte
	for chunk := range slices.Chunk([]byte(data), 64<<10) {
		chunks = fmt.Appendf(chunks, "%x;chunk-signature=%s\r\n%s\r\n", len(chunk), old, chunk)
	}
	chunks = fmt.Appendf(chunks, "0;chunk-signature=%s\r\n", old)
	sum := base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE([]byte(data))))
	for kind, end := range map[string]string{
		"": "\r\n", "-TRAILER": "x-amz-checksum-crc32:" + sum + "\r\n" + trailerSignature + old + "\r\n\r\n",
	} {
		req, _ := http.NewRequest(http.MethodPut, "https://s3.test/bucket/chunks"+kind, strings.NewReader(string(chunks)+end))
		req.Header.Set(hashHeader, signedChunks+kind)
		req.Header.Set("X-Amz-Decoded-Content-Length", fmt.Sprint(len(data)))
		if kind != "" {
			req.Header.Set("X-Amz-Trailer", "x-amz-checksum-crc32")
		}
		require.Equal(t, "200 ", sendSigned(t, client, key, req, "s3"), kind)
		assert.Equal(t, data, read("chunks"+kind, nil))
	}

	t.Setenv("AWS_SECRET_ACCESS_KEY", "dummy-rotated-key")
	_, err = store.ListBuckets(t.Context(), nil)
	assert.ErrorContains(t, err, "SignatureDoesNotMatch", "the key is read at each use")
}

func TestOnlyWhatHasThePlaceholderIsSigned(t *testing.T) {
	client, key := guestOf(t, brokertest.MockAWS(t))
	send := func(key aws.Credentials, address string, body io.Reader) string {
		req, _ := http.NewRequest(http.MethodPost, address, body)
		return sendSigned(t, client, key, req, "sqs")
	}
	assert.Regexp(t, `^200 .*\*{64}\ntext$`, send(key, "https://aws.test/a%20b?z=1&a=%2F", io.MultiReader(strings.NewReader("text"))))
	assert.Equal(t, "401 wrongly signed\n", send(aws.Credentials{AccessKeyID: "OWN", SecretAccessKey: "own"}, "https://aws.test", nil))
	assert.Regexp(t, `^403 .*presigned`, send(key, "https://aws.test?X-Amz-Credential="+key.AccessKeyID, nil))
	assert.Regexp(t, `^403 .*may have 32 MiB`, send(key, "https://aws.test", io.MultiReader(bytes.NewReader(make([]byte, maxBody+1)))))
}

func TestNoQuoteOfARequestGivesItsCredentials(t *testing.T) {
	const token = "dummy/session+token=="
	client, key := guestOf(t, webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, signature, _ := strings.Cut(r.Header.Get("Authorization"), "Signature=")
		if r.URL.Path == "/refused" {
			w.WriteHeader(http.StatusForbidden)
		}
		// S3 quotes what it would have signed as bytes too.
		for _, text := range []string{signature, r.Header.Get("X-Amz-Security-Token")} {
			fmt.Fprintf(w, "%s,% [1]x,%s,%s,", text, url.QueryEscape(text), strings.ReplaceAll(text, "/", `\/`))
		}
	}), "aws.test").Routes()[0])
	t.Setenv("AWS_SESSION_TOKEN", token)
	for _, path := range []string{"/refused", "/not-storage"} {
		req, _ := http.NewRequest(http.MethodGet, "https://aws.test"+path, nil)
		assert.Regexp(t, `^\d+ (\*+,){8}$`, sendSigned(t, client, key, req, "s3"))
	}
}

func TestASignedEventStreamKeepsStreaming(t *testing.T) {
	frameOf := func(payload string) []byte {
		frame := binary.BigEndian.AppendUint64(nil, uint64(16+len(payload))<<32) // its length, and no headers
		frame = append(binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame)), payload...)
		return binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame))
	}
	client, key := guestOf(t, webtest.Start(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/vnd.amazon.eventstream")
		_, _ = w.Write(frameOf(brokertest.KeyID))
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	}), "aws.test").Routes()[0])
	client.Timeout = 10 * time.Second
	req, _ := http.NewRequest(http.MethodPost, "https://aws.test/model/m/converse-stream", strings.NewReader("{}"))
	require.NoError(t, v4.NewSigner().SignHTTP(t.Context(), key, req, "any", "bedrock", "us-east-1", time.Now()))
	response, err := client.Do(req)
	require.NoError(t, err)
	defer response.Body.Close()
	want := frameOf(strings.Repeat("*", len(brokertest.KeyID)))
	got := make([]byte, len(want))
	_, err = io.ReadFull(response.Body, got)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestCallsThatHandOutCredentials(t *testing.T) {
	// Each is a service, a URL, a target and a body.
	for call, isRefused := range map[[4]string]bool{
		{"sts", "/", "", "Action=GetCallerIdentity"}:                       false,
		{"sts", "/", "", "Action=GetSessionToken"}:                         true,
		{"sts", "/?Action=AssumeRole", "", "Action=GetCallerIdentity"}:     true,
		{"sts", "/", "", "Action=GetCallerIdentity&%61ction=Assume%52ole"}: true,
		{"sts", "/", "", ""}:                                                                          true,
		{"iam", "/", "", "Action=CreateAccessKey"}:                                                    true,
		{"iam", "/", "", "Action=ListAccessKeys"}:                                                     false,
		{"ecr", "/", "Registry_V1.GetAuthorizationToken", "{}"}:                                       true,
		{"secretsmanager", "/", "secretsmanager.GetSecretValue", "{}"}:                                true,
		{"redshift", "/service/R/operation/GetClusterCredentials", "", ""}:                            true,
		{"codeartifact", "/v1/authorization-token", "", ""}:                                           true,
		{"dynamodb", "/", "DynamoDB_20120810.GetItem", `{"NextToken": "a"}`}:                          false,
		{"bedrock", "/model/m/count-tokens", "", ""}:                                                  false,
		{"s3", "/bucket/credentials", "", ""}:                                                         false,
		{"bedrock", "https://b.amazonaws.com/model/m/invoke", "", `{"text": "f(); action = token;"}`}: false,
		{"execute-api", "https://a.amazonaws.com/operation/refreshToken", "", ""}:                     false,
		{"bedrock", "https://s3.test/", "", "Action=AssumeRole"}:                                      true,
		{"s3express", "/?session", "", ""}:                                                            true,
		{"s3", "/minio/admin/v3/add-service-account", "", ""}:                                         true,
		{"s3", "/v20180820/accessgrantsinstance/dataaccess?target=x", "", ""}:                         true,
	} {
		req := httptest.NewRequest(http.MethodPost, call[1], nil)
		if call[2] != "" {
			req.Header.Set("X-Amz-Target", call[2])
		}
		check := func(allow ...string) error { return checkCall(req, scope{service: call[0]}, []byte(call[3]), allow) }
		err := check("sts:Other")
		require.Equal(t, isRefused, err != nil, call)
		if denial, ok := errors.AsType[*egress.Denial](err); ok {
			_, name, _ := strings.Cut(denial.Detail, "?allow=")
			name, _, _ = strings.Cut(name, " ")
			assert.NoError(t, check(name), "the denial names what allows it")
		}
	}
}

func FuzzRequest(f *testing.F) {
	old := strings.Repeat("0", 64)
	f.Add("AWS4-HMAC-SHA256 Credential=A/20260101/r/s3/aws4_request, SignedHeaders=host, Signature=0",
		[]byte("1;chunk-signature="+old+"\r\na\r\n0;chunk-signature="+old+"\r\nk:v\r\n"+trailerSignature+old+"\r\n"))
	f.Fuzz(func(t *testing.T, header string, body []byte) {
		asked, _ := parseScope(header)
		_ = checkCall(httptest.NewRequest(http.MethodPost, "/", nil), asked, body, nil)
		chunks := newChunkSigner(bytes.NewReader(body), "key", asked, time.Time{}, old)
		chunks.hold = func(size int64) error {
			if size > int64(len(body))+2 {
				return errLargeBody
			}
			return nil
		}
		if signed, err := io.ReadAll(chunks); err == nil {
			assert.Len(t, signed, len(body))
		}
	})
}
