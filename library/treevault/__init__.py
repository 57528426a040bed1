"""treevault"""
