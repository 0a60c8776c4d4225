apiVersion: v2
name: telpher
description: One Telpher KV cache on each GPU node
type: application
version: 0.2.0
appVersion: "0.2.0"
