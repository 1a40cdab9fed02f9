package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/crypto/ssh"
)

func init() {
	clients["postgres"], clients["ssh"], clients["aws"] = query, runCommand, sendSigned
}

// query prints the tag of a query's answer.
func query(address string, _ []string) error {
	conn, err := pgconn.Connect(context.Background(), address)
	if err != nil {
		return err
	}
	results, err := conn.Exec(context.Background(), "select").ReadAll()
	for _, result := range results {
		fmt.Print(result.CommandTag)
	}
	return err
}

// runCommand runs args[0]. It trusts the key that git's ssh would.
func runCommand(address string, args []string) error {
	u, err := url.Parse(address)
	if err != nil {
		return err
	}
	checker := ssh.CertChecker{IsHostAuthority: func(key ssh.PublicKey, _ string) bool {
		return strings.Contains(os.Getenv("GIT_SSH_COMMAND"), strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key))))
	}}
	config := &ssh.ClientConfig{User: u.User.Username(), HostKeyCallback: checker.CheckHostKey}
	client, err := ssh.Dial("tcp", u.Host, config)
	if err != nil {
		return err
	}
	session, err := client.NewSession()
	if err != nil {
		return err
	}
	session.Stdout, session.Stderr = os.Stdout, os.Stderr
	return session.Run(args[0])
}

// sendSigned posts args[1] to the service args[0], signed with the keys in the environment.
func sendSigned(address string, args []string) error {
	req, err := http.NewRequest(http.MethodPost, strings.Replace(address, "aws", "https", 1), strings.NewReader(args[1]))
	if err != nil {
		return err
	}
	key := aws.Credentials{
		AccessKeyID: os.Getenv("AWS_ACCESS_KEY_ID"), SecretAccessKey: os.Getenv("AWS_SECRET_ACCESS_KEY"),
	}
	hash := fmt.Sprintf("%x", sha256.Sum256([]byte(args[1])))
	if err := v4.NewSigner().SignHTTP(req.Context(), key, req, hash, args[0], "us-east-1", time.Now()); err != nil {
		return err
	}
	return send(req)
}
